#!/usr/bin/env bash
# Builds the image, and checks the server in it: with Docker where an engine runs, else with buildah.
#   BASE_IMAGE   what to build on
#   MOUNTS       volumes for buildah's build, such as /etc/ssl/certs:/etc/ssl/certs:ro
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
. "$root/tests/shipping/serving.sh"
image=ipuserve-test-$$
build=(--tag "$image" --build-arg "BASE_IMAGE=${BASE_IMAGE:-python:3.12-slim}")
port=$(free_port)

with_docker() {
    docker build "${build[@]}" "$root"
    trap 'docker rm --force --volumes "$image"; docker rmi "$image"' EXIT
    docker run --detach --name "$image" --publish "127.0.0.1:$port:8000" --read-only --volume /tmp \
        --env IPUSERVE_ALLOW_OPEN_ADMIN=true "$image"
    check_server "http://127.0.0.1:$port"
    [ "$(docker exec "$image" id -u)" != 0 ]
    docker stop --time 30 "$image"
    [ "$(docker wait "$image")" = 0 ]
}

with_buildah() {
    for mount in ${MOUNTS:-}; do build+=(--volume "$mount"); done
    buildah build --format docker --isolation chroot --pull=missing "${build[@]}" "$root"
    container=$(buildah from --pull-never "$image")
    run=(buildah run --isolation chroot --env IPUSERVE_HOST=127.0.0.1 --env "IPUSERVE_PORT=$port")
    run+=("$container" --)
    trap 'kill "${server:-$runner}" 2>/dev/null || true; wait; buildah rm "$container"; buildah rmi "$image"' EXIT
    "${run[@]}" ipuserve serve &
    runner=$!
    check_server "http://127.0.0.1:$port"
    # A chroot shares our process ids, so the server can be found as the parent of a device.
    device=$(curl --silent "http://127.0.0.1:$port/v2/devices" | grep -o '"pid": *[0-9]*' | tr -dc '0-9\n')
    server=$(awk '/^PPid/ {print $2}' "/proc/${device%%$'\n'*}/status")
    [ "$(stat --format %u "/proc/$server")" != 0 ]
    health=$(buildah inspect --type image --format '{{index .Docker.Config.Healthcheck.Test 3}}' "$image")
    "${run[@]}" python3 -c "$health"
    kill -TERM "$server"
    wait "$runner"
}

if docker info >/dev/null 2>&1; then with_docker; else with_buildah; fi
echo "The image serves as a user other than root, and stops cleanly."
