"""NumPyro's own environment. JAX and torch each pin their own CUDA libraries."""

import subprocess
import venv


def peer_python(folder, *, cuda=False):
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    packages = ["numpyro==0.22.0", f"jax{'[cuda12]' * cuda}==0.10.2"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python
