#!/usr/bin/env bash
# Installs the last commit outside the checkout, as a wheel and from git, and serves from each.
set -euo pipefail
. "$(dirname "$0")/serving.sh"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

install_and_serve() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --constraint "$root/requirements/run.txt" "$2"
    isolated "$root/tests/shipping/serve_installed.sh" "$scratch/$1"
}

install_and_serve from-git "git+file://$root"
git clone --quiet "$root" source
from-git/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source
install_and_serve from-wheel dist/ipuserve-*.whl
echo "The package serves, installed from git and from a wheel."
