#!/usr/bin/env bash
# Python 3.11 gets ArviZ 0.23, and later ones get 1.x. This runs the tests that touch ArviZ under the other one.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
if .venv/bin/python -c "import importlib.metadata as m, sys; sys.exit(not m.version('arviz').startswith('0.'))"; then
    packages=("arviz==1.3.*" "arviz-base==1.3.*" "arviz-stats==1.3.*" "arviz-plots==1.3.*" lazy_loader)
else
    packages=("arviz==0.23.*" platformdirs setuptools)
fi
other=.venv/other-arviz
[ -d "$other/arviz" ] || .venv/bin/python -m pip install --quiet --ignore-requires-python --no-deps --target "$other" "${packages[@]}"
export PYTHONPATH="$PWD/$other" OMP_NUM_THREADS=1
.venv/bin/python -W ignore -c "import arviz; print('ArviZ', arviz.__version__)"
exec .venv/bin/python -m pytest -m arviz "$@"
