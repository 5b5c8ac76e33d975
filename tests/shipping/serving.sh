# Sourced by the scripts beside it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)

free_port() {
    python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# With OFFLINE set, the command has no network but loopback. That needs root.
isolated() {
    if [ -n "${OFFLINE:-}" ]; then
        unshare --net sh -c 'ip link set lo up && exec "$@"' - "$@"
    else
        "$@"
    fi
}

# Waits for the server at $1, and tries its routes and pages.
check_server() {
    curl --silent --fail --retry 90 --retry-delay 1 --retry-all-errors "$1/v2/health/ready" >/dev/null
    sh "$root/tests/smoke.sh" "$1"
    (cd "$root" && SHIPPED_URL=$1 .venv/bin/pytest --quiet -m shipped tests/shipping)
}
