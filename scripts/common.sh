# shellcheck shell=bash disable=SC2034
# Sourced by the other scripts. It moves to the top of the checkout.

set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
python=$PWD/.venv/bin/python
release=$PWD/target/release

fail() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

build() {
    command -v cargo >/dev/null || fail "cargo was not found; install a current Rust"
    cargo build --release --locked --target-dir target
}

# environment NAME: brings .venv up to requirements/NAME.txt. $PYTHON chooses the interpreter.
environment() {
    local stamp=.venv/$1.installed
    cat requirements/*.txt | cmp -s - "$stamp" && return
    if [ ! -x .venv/bin/pip ]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
            fail "the pinned torch needs Python 3.11 or newer; set PYTHON to one"
        "${PYTHON:-python3}" -m venv .venv || fail "cannot make .venv; on Debian, install python3-venv"
    fi
    echo "Installing requirements/$1.txt into .venv. With torch, that takes a few minutes and 6 GB."
    "$python" -m pip install --quiet --no-compile --requirement "requirements/$1.txt"
    cat requirements/*.txt >"$stamp"
}
