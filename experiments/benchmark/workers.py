"""Starts each measurement in a fresh process, one at a time, in its own environment."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
PEER_PACKAGES = ["bambi==0.21.0", "nutpie==0.16.11"]


def set_up_peer(folder, python):
    """The Python of an environment that has the peer, which is made if it is not there."""
    executable = folder / "bin" / "python"
    if not executable.exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
    subprocess.run([executable, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
    return executable


class Workers:
    def __init__(self, folder, peer_python):
        self.folder, self.peer_python = folder and str(folder), peer_python

    def ours(self, name, method, *, environment=None, **options):
        return self._run(sys.executable, "ours.py", environment or {}, name=name, method=method, **options)

    def peer(self, name, **options):
        # nutpie runs the chains on its own threads, and BLAS threads beside them only slow it down.
        serial = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
        return self._run(self.peer_python, "peer.py", serial, name=name, **options)

    def _run(self, python, script, environment, **options):
        start = time.perf_counter()
        command = [python, HERE / script, json.dumps({"folder": self.folder, **options})]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{script} failed on {options}:\n{done.stderr[-3000:]}")
        figures = json.loads(done.stdout.splitlines()[-1]) | {"script_seconds": time.perf_counter() - start}
        figures["compiled"] = done.stderr.count("torchbayes: compiling")
        if "ess" in figures:
            figures["ess_per_cpu_second"] = figures["ess"] / figures["cpu_seconds"]
        shown = {key: value for key, value in options.items() if key != "priors"} | figures
        print(
            script,
            *(f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in shown.items()),
            flush=True,
        )
        return figures
