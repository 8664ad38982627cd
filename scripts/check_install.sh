#!/usr/bin/env bash
# Installs the committed project into empty environments outside the checkout, from a wheel and from a git URL, and
# runs the demo there. The arguments are the Pythons to try: by default python3.11 and python3.12.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
[ $# -gt 0 ] || set -- python3.11 python3.12
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export NUMBA_CACHE_DIR="$scratch/cache"

"$1" -m pip wheel --quiet --no-deps --wheel-dir wheel "git+file://$root"
for python in "$@"; do
    for source in "$scratch"/wheel/*.whl "git+file://$root"; do
        rm -rf environment torchbayes-demo.html
        "$python" -m venv environment
        environment/bin/python -m pip install --quiet --no-compile --constraint "$root/scripts/constraints.txt" "$source"
        environment/bin/torchbayes demo >demo.txt
        grep -q "simulated" demo.txt
        test -s torchbayes-demo.html
        echo "ok: $("$python" --version), $source"
    done
done
