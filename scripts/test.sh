#!/usr/bin/env bash
# Sets everything up in .venv, then runs pytest with the given arguments. Paths are
# relative to the top of the checkout; `-n 0` runs the tests in one process.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

prepare_environment test,dev
cd "$root"
exec pytest -n 2 "$@"
