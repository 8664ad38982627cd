#!/usr/bin/env bash
# Installs the committed project into empty environments outside the checkout, from a wheel and from a git URL, and
# runs the demo there. The arguments are the Pythons to try: by default python3.11, python3.12 and python3.13.
# With OWN_TORCH=1, each Python's own torch is used, which saves a download of gigabytes.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
[ $# -gt 0 ] || set -- python3.11 python3.12 python3.13
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export NUMBA_CACHE_DIR="$scratch/cache"
constraints="$root/scripts/constraints.txt"
[ -z "${OWN_TORCH:-}" ] || constraints=/dev/null

"$1" -m pip wheel --quiet --no-deps --wheel-dir wheel "git+file://$root"
for python in "$@"; do
    for source in "$scratch"/wheel/*.whl "git+file://$root"; do
        rm -rf environment torchbayes-demo.html
        "$python" -m venv ${OWN_TORCH:+--system-site-packages} environment
        environment/bin/python -m pip install --quiet --no-compile --constraint "$constraints" "$source"
        environment/bin/torchbayes demo >demo.txt
        grep -q "simulated" demo.txt
        test -s torchbayes-demo.html
        echo "ok: $("$python" --version), $source"
    done
done
