#!/usr/bin/env bash
# Sets up what is needed, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
# The tests run side by side, so each keeps to one thread.
export OMP_NUM_THREADS=1
# Compile once here, and not in every worker at the same time.
.venv/bin/python -W ignore -c "
import torchbayes as tb
tb.LinearRegression('rt ~ 1', tb.datasets.simulated_reading()).fit_nuts(progress=False)"
exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
