#!/usr/bin/env bash
# Sets everything up in .venv, then runs `fairseq-ext demo` with the given arguments.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

prepare_environment
exec fairseq-ext demo "$@"
