#!/usr/bin/env bash
# Runs the tests in a scratch environment with the oldest releases that pyproject.toml allows. Arguments go to pytest.
# With OWN_TORCH=1, the torch of $PYTHON is used, if it is that oldest release.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
export NUMBA_CACHE_DIR="$scratch/cache" OMP_NUM_THREADS=1

# Each floor, such as numpy>=2.0, becomes numpy==2.0. The tools that build and lint the project are left free.
sed -n '/^dependencies/,/^\[project.scripts/p' pyproject.toml | grep -oE '"[A-Za-z0-9_-]+(\[[a-z]+\])?>=[0-9.]+' |
    sed -E 's/"//; s/\[.*\]//; s/>=/==/' | grep -vE '^(mypy|ruff)=' >"$scratch/oldest.txt"
"${PYTHON:-python3.11}" -m venv ${OWN_TORCH:+--system-site-packages} "$scratch/environment"
python="$scratch/environment/bin/python"
"$python" -m pip install --quiet --constraint "$scratch/oldest.txt" --editable ".[dev]"
"$python" -m pytest "$@"
