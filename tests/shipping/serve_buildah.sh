#!/usr/bin/env bash
# Checks the server in the image $1, with buildah and no container engine.
set -euo pipefail
. "$(dirname "$0")/serving.sh"
port=$(free_port)
container=$(buildah from --pull-never "$1")
run=(buildah run --isolation chroot --env IPUSERVE_HOST=127.0.0.1 --env "IPUSERVE_PORT=$port")
run+=("$container" --)
trap 'kill "${server:-$runner}" 2>/dev/null || true; wait; buildah rm "$container"' EXIT
"${run[@]}" ipuserve serve &
runner=$!
check_server "http://127.0.0.1:$port"
# A chroot shares our process ids, so the server can be found as the parent of a device.
device=$(curl --silent "http://127.0.0.1:$port/v2/devices" | grep -o '"pid": *[0-9]*' | tr -dc '0-9\n')
server=$(awk '/^PPid/ {print $2}' "/proc/${device%%$'\n'*}/status")
[ "$(stat --format %u "/proc/$server")" != 0 ]
health=$(buildah inspect --type image --format '{{index .Docker.Config.Healthcheck.Test 3}}' "$1")
"${run[@]}" python3 -c "$health"
kill -TERM "$server"
wait "$runner"
