"""Lets `serve` take tritonserver's command line, or says what to change in it.

The names are those of src/command_line_parser.cc in triton-inference-server/server.
"""

import re
from typing import Any

from typer.core import TyperCommand

from app.commands.flags import fail

# Triton takes any unambiguous start of a flag, and people write --model-repo.
OURS = {
    r"model-store|model-repo(s|si|sit|sito|sitor|sitory)?": "--repository",
    r"http-port": "--port",
    r"metrics-port": "--metrics-port",
}
# The first that matches.
ADVICE = {
    r"http-address|metrics-address": "use --host, which is for both ports",
    r"http-max-input-size": "use --max-request-bytes",
    r"http-restricted-api": "use --api-key and --admin-key",
    r"allow-http": "leave it out; HTTP is always on",
    r"(allow-|reuse-)?(grpc|sagemaker|vertex-ai).*": "leave it out; there is only HTTP",
    r"allow-(gpu-|cpu-)?metrics|metrics-(config|interval-ms)": (
        "leave it out; /metrics is always on, and --metrics-port gives it a port of its own"
    ),
    r"strict-model-config|disable-auto-complete-config": (
        "leave it out; a config is optional, and is completed from its model"
    ),
    r"strict-readiness|exit-on-error": (
        "leave it out; a broken model never stops the server, and GET /v2/models says what is wrong"
    ),
    r"model-control-mode|load-model|repository-poll-secs": (
        "leave it out; every model loads at the start, and load and unload always work, so call "
        "load after you change a model's files"
    ),
    r"model-config-name": "name the file config.pbtxt",
    r"model-load-thread-count": "use --devices; each loads one model at a time",
    r"log-(verbose|info|warning|error)": "use --log-level debug, info, warning or error",
    r"log-(file|format)": "leave it out; the log is lines of JSON on standard error",
    r"trace-.*": "use --slow-request-seconds, which logs where a request's time went",
    r"exit-timeout-secs": "leave it out; SIGTERM finishes what was accepted, within --run-timeout",
    r"backend-.*|repoagent-directory": (
        "leave it out; there is one backend, for ONNX, whose threads --threads-per-device sets"
    ),
    r"rate-limit.*": "use --devices and --max-queue",
    r"(response-)?cache-.*": "leave it out; replies are not cached",
    r"(cuda|pinned-memory|min-supported)-.*|model-load-gpu-limit|enable-peer-access": (
        "leave it out; no GPU is used"
    ),
    r"id|host-policy|reuse-http-port|http-header-forward-pattern|model-namespacing"
    r"|model-load-retry-count|(http|buffer-manager)-thread-count": "leave it out",
}


class TakesTritonFlags(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _translated(args))


def _translated(arguments: list[str]) -> list[str]:
    translated, lacking, repositories = [], {}, 0
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if ours := _look_up(OURS, flag):
            repositories += ours == "--repository"
            argument = ours + equals + value
        elif advice := _look_up(ADVICE, flag):
            lacking[flag] = f"Triton's {flag} is not supported: {advice}"
        translated.append(argument)
    if repositories > 1:
        lacking["--model-repository"] = (
            "--model-repository may be given only once: link the models' folders into one"
        )
    if lacking:
        fail("\nipuserve: ".join(lacking.values()))
    return translated


def _look_up(table: dict[str, str], flag: str) -> str | None:
    spelt = flag.replace("_", "-")
    return next((text for name, text in table.items() if re.fullmatch(f"--({name})", spelt)), None)
