#!/usr/bin/env bash
# Makes .venv in the checkout and installs the package there, with any extras named as the first argument.
set -euo pipefail
cd "$(dirname "$0")/.."
wanted="$(cksum <pyproject.toml) $PWD"
stamp=".venv/installed${1:+-$1}"
[ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && exit 0

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --constraint scripts/constraints.txt --editable ".${1:+[$1]}"
echo "$wanted" >"$stamp"
