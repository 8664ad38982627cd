#!/usr/bin/env bash
# On a machine with a CUDA GPU: runs the tests that need one, and then the benchmark beside NumPyro, which takes about
# seven minutes once its packages are installed. Results go to experiments/output/. Arguments go to the benchmark.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -n "${GPU_PYTHON:-}" ] || scripts/setup.sh dev
python="${GPU_PYTHON:-.venv/bin/python}"
"$python" -c "import sys, torch; sys.exit(not torch.cuda.is_available())" || {
    echo "The torch of $python sees no CUDA GPU. Set GPU_PYTHON to a Python that has one, and this package." >&2
    exit 1
}
mkdir -p experiments/output
status=0
"$python" -m pytest tests/interface/test_devices.py -k gpu | tee experiments/output/gpu_tests.txt || status=1
"$python" experiments/gpu_benchmark.py "$@" || status=1
exit "$status"
