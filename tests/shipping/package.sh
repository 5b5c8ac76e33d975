#!/usr/bin/env bash
# Installs the last commit outside the checkout, as a wheel and from git, and serves from each.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
. "$root/tests/shipping/serving.sh"
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; wait; rm -rf "$scratch"' EXIT
cd "$scratch"

install_and_serve() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --constraint "$root/requirements/run.txt" "$2"
    "$1/bin/ipuserve" --version
    port=$(free_port)
    (cd "$1" && exec bin/ipuserve serve --port "$port" --devices 1) &
    server=$!
    check_server "http://127.0.0.1:$port"
    kill "$server"
    wait "$server"
    server=
}

install_and_serve from-git "git+file://$root"
git clone --quiet "$root" source
from-git/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source
install_and_serve from-wheel dist/ipuserve-*.whl
echo "The package serves, installed from git and from a wheel."
