# Sourced by the scripts beside it.

free_port() {
    python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

# Waits for the server at $1, runs the smoke script against it, and has it render both pages.
check_server() {
    curl --silent --fail --retry 90 --retry-delay 1 --retry-all-errors "$1/v2/health/ready" >/dev/null
    sh "$root/tests/smoke.sh" "$1"
    curl --silent --show-error --fail "$1/v2/models/add/report" | grep '<svg' >/dev/null
    curl --silent --show-error --fail "$1/" >/dev/null
}
