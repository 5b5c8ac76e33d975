"""Starts ipuserve and Triton on loopback, and ends them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import onnx
from onnx.helper import tensor_dtype_to_np_dtype
from tritonclient.utils import np_to_triton_dtype

HOST = "127.0.0.1"
DEVICES = 2
MAX_BATCH = 32


class Server(NamedTuple):
    address: str
    pid: int

    @property
    def url(self):
        return f"http://{self.address}"


@contextmanager
def ipuserve(folder, models, *flags):
    """`models` maps names to the ONNX files that are uploaded."""
    command = [sys.executable, "-m", "app", "serve", "--repository", folder / "models"]
    with _running([*command, "--devices", DEVICES, *flags, "--host", HOST, "--port"], folder) as up:
        for name, path in models.items():
            url = f"{up.url}/v2/models/{name}"
            httpx.put(url, content=path.read_bytes(), timeout=600).raise_for_status()
        yield up


@contextmanager
def triton(folder, models, environment, *, batching):
    """`environment` is a virtual environment that holds nvidia-pytriton and onnxruntime."""
    [packages] = environment.resolve().glob("lib/python3.*/site-packages")
    home = packages / "pytriton" / "tritonserver"
    stub = home / "python_backend_stubs" / packages.parent.name.removeprefix("python")
    for part in (home / "backends" / "python", stub):
        shutil.copytree(part, folder / "backends" / "python", dirs_exist_ok=True)
    for name, path in models.items():
        version = folder / "models" / name / "1"
        version.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("peer_model.py"), version / "model.py")
        (version.parent / "config.pbtxt").write_text(_config(path, batching))
    command = [
        home / "bin" / "tritonserver",
        *("--backend-directory", folder / "backends", "--model-repository", folder / "models"),
        *("--allow-grpc", "false", "--allow-metrics", "false"),
        *("--http-address", HOST, "--http-port"),
    ]
    libraries = f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}"
    paths = {"PATH": f"{environment.resolve()}/bin:{os.defpath}", "PYTHONPATH": str(packages)}
    with _running(command, folder, **paths, LD_LIBRARY_PATH=libraries) as up:
        yield up


def _config(path, batching):
    graph = onnx.load(path).graph
    weights = {tensor.name for tensor in graph.initializer}
    lines = [
        'backend: "python"',
        f"max_batch_size: {MAX_BATCH} dynamic_batching {{}}" if batching else "max_batch_size: 0",
        f"instance_group {{ count: {DEVICES} kind: KIND_CPU }}",
        f'parameters {{ key: "onnx" value {{ string_value: {json.dumps(str(path.resolve()))} }} }}',
    ]
    for side, values in (("input", graph.input), ("output", graph.output)):
        for value in (value for value in values if value.name not in weights):
            tensor = value.type.tensor_type
            datatype = np_to_triton_dtype(tensor_dtype_to_np_dtype(tensor.elem_type))
            dims = [dim.dim_value or -1 for dim in tensor.shape.dim]
            dims = dims[1:] if batching and dims[0] == -1 else dims
            lines.append(
                f'{side} {{ name: "{value.name}" data_type: TYPE_{datatype} dims: {dims} }}'
            )
    return "\n".join(lines)


@contextmanager
def _running(command, folder, **variables):
    """The command ends with the flag that takes the port."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    folder.mkdir(exist_ok=True)
    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), str(port)],
            stdout=output,
            stderr=output,
            env=os.environ | variables,
        )
    try:
        server, deadline = Server(f"{HOST}:{port}", process.pid), time.monotonic() + 90
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        process.wait()


def _is_ready(server):
    with suppress(httpx.TransportError):
        return httpx.get(f"{server.url}/v2/health/ready").is_success
    return False
