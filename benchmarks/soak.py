"""Mixed models and shapes against a real server, while workers are killed and versions swapped.

    python -m benchmarks.soak [--seconds 600] [--cycles 200] [--minilm MODEL.onnx]

Every answer is checked against onnxruntime. It exits with 1 after a wrong answer, a failed request,
or resident memory that grew by over 10%: in the run, or in the load and unload cycles after it.
"""

import argparse
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import onnx
from tritonclient import http
from tritonclient.utils import InferenceServerException

from app.pool.system import resident_bytes
from benchmarks.serving import servers
from tests.support.models import assert_close, normal, oracle, parse
from tests.support.triton_client import tensors

CLIENTS = 8
MAX_GROWTH = 0.10
LAYER = """(float[N, T, 512] x) => (float[N, T, 512] y) {
    h = MatMul(x, w)  t = Tanh(h)  y = Softmax<axis = -1>(t) }"""
ACROSS_SAMPLES = "(float[N, 8] x) => (float[N, 8] y) { y = Softmax<axis = 0>(x) }"
IMAGE = """(float[N, 3, H, W] x) => (float[N, 8, H, W] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Relu(c) }"""
SCALE = "(float[N, 4] x) => (float[N, 4] y) { y = Mul(x, version) }"


def make_models(minilm):
    """Each model with the inputs that it is sent."""
    models = {
        "layer": (
            parse(LAYER, w=normal(512, 512) / 20),
            [
                {"x": normal(n, t, 512, seed=s)}
                for n in (1, 3)
                for t in (1, 2, 7, 13, 40)
                for s in (0, 1)
            ],
        ),
        "across": (parse(ACROSS_SAMPLES), [{"x": normal(n, 8)} for n in range(1, 9)]),
        "image": (
            parse(IMAGE, w=normal(8, 3, 3, 3)),
            [{"x": normal(1, 3, n, n, seed=s)} for n in (8, 33, 96) for s in (0, 1)],
        ),
        "swapped": (scale_by(1), [{"x": normal(n, 4)} for n in (1, 2)]),
    }
    if minilm:
        ids = [np.random.default_rng(n).integers(1000, 30_000, (1, n)) for n in range(5, 70, 4)]
        texts = [{"input_ids": x, "attention_mask": x // x, "token_type_ids": 0 * x} for x in ids]
        models["minilm"] = (onnx.load(minilm), texts)
    return models


def scale_by(version):
    return parse(SCALE, version=np.float32(version))


class Soak:
    def __init__(self, server, cases):
        self.server = server
        self.cases = cases
        self.api = httpx.Client(base_url=f"{server.url}/v2", timeout=600)
        self.counts = Counter()
        self.lock = threading.Lock()
        self.over = threading.Event()

    def count(self, what):
        with self.lock:
            self.counts[what] += 1

    def check(self, client, name, inputs, expected):
        try:
            reply = client.infer(name, tensors(inputs))
            scale = int(reply.get_response()["model_version"]) if name == "swapped" else 1
            for key, y in expected.items():
                assert_close(reply.as_numpy(key), scale * y)
            self.count("right")
        except (InferenceServerException, OSError, AssertionError) as fault:
            self.count("wrong" if isinstance(fault, AssertionError) else "failed")
            print(f"{name}: {fault}", file=sys.stderr)

    def send_requests(self, seed):
        generator = random.Random(seed)
        with http.InferenceServerClient(self.server.address) as client:
            while not self.over.is_set():
                self.check(client, *generator.choice(self.cases))

    def swap_versions(self):
        for version in itertools.count(2):
            if self.over.wait(2):
                return
            model = scale_by(version).SerializeToString()
            self.api.put("/models/swapped", content=model).raise_for_status()
            self.api.delete(f"/models/swapped/versions/{version - 1}").raise_for_status()
            self.count("swaps")

    def worker_pids(self):
        return [device["pid"] for device in self.api.get("/devices").json()["devices"]]

    def memory(self):
        """Of the server, and of its largest worker."""
        return resident_bytes(self.server.pid), max(map(resident_bytes, self.worker_pids()))

    def under_load(self, seconds):
        """Only the last device is killed, so that a leak has the whole run to show on the first."""
        samples = []
        with ThreadPoolExecutor(CLIENTS + 1) as threads:
            jobs = [threads.submit(self.send_requests, seed) for seed in range(CLIENTS)]
            jobs.append(threads.submit(self.swap_versions))
            try:
                for second in range(1, seconds + 1):
                    time.sleep(1)
                    samples.append(self.memory())
                    if second % 10 == 0:
                        os.kill(self.worker_pids()[-1], signal.SIGKILL)
                        self.count("kills")
            finally:
                self.over.set()
        for job in jobs:
            job.result()
        return samples

    def cycling(self, cycles):
        case, samples = next(case for case in self.cases if case[0] == "layer"), []
        with http.InferenceServerClient(self.server.address) as client:
            for _ in range(cycles):
                client.unload_model("layer")
                client.load_model("layer")
                self.check(client, *case)
                samples.append(self.memory())
        return samples


def is_flat(title, samples):
    """Compares the second fifth of the samples with the last. The first is warm-up."""
    fifth, flat = max(1, len(samples) // 5), True
    for process, series in zip(("server", "worker"), zip(*samples, strict=True), strict=True):
        early, late = map(statistics.median, (series[fifth : 2 * fifth], series[-fifth:]))
        print(
            f"{title}: {process} {early / 1e6:.0f} to {late / 1e6:.0f} MB, {late / early - 1:+.1%}"
        )
        flat &= late <= early * (1 + MAX_GROWTH)
    return flat


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--minilm", type=Path, help="adds the published MiniLM to the mix")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files, cases = {}, []
        for name, (model, requests) in make_models(options.minilm).items():
            files[name] = Path(scratch, f"{name}.onnx")
            onnx.save(model, files[name])
            cases += [(name, inputs, oracle(model, inputs)) for inputs in requests]
        with servers.ipuserve(Path(scratch), files) as server:
            soak = Soak(server, cases)
            flat = is_flat(f"{options.seconds} s of load", soak.under_load(options.seconds))
            flat &= is_flat(f"{options.cycles} loads and unloads", soak.cycling(options.cycles))
    counts = soak.counts
    print(*(f"{counts[k]:,} {k}" for k in ("right", "wrong", "failed", "kills", "swaps")), sep=", ")
    sys.exit(not flat or counts["wrong"] + counts["failed"] > 0)


if __name__ == "__main__":
    main()
