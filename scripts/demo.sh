#!/usr/bin/env bash
# Sets up what is needed, and runs the demo. Arguments go to `torchbayes demo`.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
"$root/scripts/setup.sh"
exec "$root/.venv/bin/torchbayes" demo "$@"
