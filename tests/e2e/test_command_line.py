import shlex
import subprocess

import pytest
from typer.testing import CliRunner

from app import VERSION
from app.cli import cli
from app.settings import Settings
from engine.limits import flag
from tests.support.server import ROOT, Server


def run(*arguments, **environment):
    return CliRunner().invoke(cli, list(map(str, arguments)), env=environment)


def test_version():
    assert run("--version").output == f"ipuserve {VERSION}\n"


def test_every_setting_is_in_the_help_and_the_manual():
    help, manual = run("serve", "--help").output, (ROOT / "docs/deployment.md").read_text()
    assert "Examples:" in help
    for name in Settings.model_fields:
        assert flag(name) in help and f"`{flag(name)}`" in manual


def test_the_greeting_has_a_curl_line_that_works_on_the_example(tmp_path):
    with Server(None, cwd=tmp_path) as server:
        server.process.stdout.readline()
        curl = shlex.split(server.process.stdout.readline())
        assert b'"data":[4.0,8.0]' in subprocess.run(curl, capture_output=True).stdout
    assert (tmp_path / "models/add/1/model.onnx").is_file()


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["--devices", 0], {}, "--devices: Input should be greater than 0"),
        ([], {"IPUSERVE_PORT": "http"}, "--port"),
        (["--target", "mk9"], {}, "mk1, mk2"),
        (["--api-key-file", "absent"], {}, "--api-key-file"),
        (["--port", 0, "--repository", f"{__file__}/models"], {}, "choose another with --repo"),
    ],
)
def test_a_bad_setting_gets_one_plain_line(arguments, environment, message):
    result = run("serve", *arguments, **environment)
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert message in result.output


def test_a_busy_port(server):
    result = run("serve", "--port", server.address.split(":")[1])
    assert result.exit_code == 1 and "already in use" in result.output
