#!/usr/bin/env bash
# Checks the server that is installed in the environment $1.
set -euo pipefail
. "$(dirname "$0")/serving.sh"
cd "$1"
bin/ipuserve --version
port=$(free_port)
bin/ipuserve serve --port "$port" --devices 1 &
server=$!
trap 'kill "$server"; wait "$server"' EXIT
check_server "http://127.0.0.1:$port"
