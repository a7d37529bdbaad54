# shellcheck shell=bash
# Sourced by the other scripts: prepares .venv at the top of the checkout, and puts it
# first on PATH. Set PYTHON to choose the interpreter of a new .venv.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
export PATH="$venv/bin:$PATH"

find_python() {
    local supported='import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))'
    local candidates=(python3 python3.11 python3.12 python3.10) python
    [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
    for python in "${candidates[@]}"; do
        if "$python" -c "$supported" 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    echo "error: no Python 3.10, 3.11 or 3.12 among: ${candidates[*]}." \
        "Set PYTHON to the path of one." >&2
    return 1
}

# Usage: prepare_environment [EXTRAS], as in `prepare_environment test,dev`.
prepare_environment() {
    local extras=${1:-} python wanted
    local stamp=$venv/.prepared${extras:+-$extras}
    # An editable install follows the sources, but not these files, nor a move.
    wanted=$root$(cat "$root"/{setup.py,scripts/environment.sh} \
        "$root"/fairseq_ext/compat/*.pth | cksum)
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return

    echo "Preparing $venv; the first time takes a few minutes." >&2
    if [[ ! -x $venv/bin/python || ! -x $venv/bin/pip ]]; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        --no-warn-conflicts torch==2.13.0 --editable "$root${extras:+[$extras]}" >&2
    "$venv/bin/fairseq-ext" setup >&2
    echo "$wanted" >"$stamp"
}
