#!/usr/bin/env bash
# Builds the image, and checks the server in it: with Docker where an engine runs, else with buildah.
#   BASE_IMAGE   what to build on
#   KERNELS      numpy or jit
#   MOUNTS       volumes for buildah's build, such as /etc/ssl/certs:/etc/ssl/certs:ro
set -euo pipefail
. "$(dirname "$0")/serving.sh"
image=ipuserve-test-$$
build=(--tag "$image" --build-arg "BASE_IMAGE=${BASE_IMAGE:-python:3.12-slim}")
build+=(--build-arg "KERNELS=${KERNELS:-numpy}")

with_docker() {
    port=$(free_port)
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
    trap 'buildah rmi "$image"' EXIT
    isolated "$root/tests/shipping/serve_buildah.sh" "$image"
}

if docker info >/dev/null 2>&1; then with_docker; else with_buildah; fi
echo "The image serves as a user other than root, and stops cleanly."
