"""Prints the simulator's estimates beside published figures. No inference is run.

    python -m benchmarks.calibration [--resnet50 MODEL.onnx] [--bert-base MODEL.onnx]

The models need a dynamic batch axis, and BERT a dynamic sequence too. It exits with 1 if a figure
that has a bound misses it.
"""

import argparse
import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from engine import CompileOptions
from engine.frontend.load import ModelSource, load_model
from engine.frontend.model import Model
from engine.profile import Profile
from engine.profile.describe import describe
from engine.runtime.compiled import CompiledModel
from simulator import Device
from tests.support.hollow import hollow_bert
from tests.support.models import parse

MEDIAN_ERROR, WORST_ERROR, THROUGHPUT_FACTOR = 0.10, 0.30, 1.4


class Throughput(NamedTuple):
    shape: tuple[int, ...]
    samples_per_second: int
    bounded: bool = False
    precision: str = "fp16"


IMAGE = (3, 224, 224)
# Batches 4 and 32: bytedance/ByteMLPerf, byte_infer_perf/general_perf/reports/IPU, on a C600.
# Batches 1 and 80: graphcore/PopRT, benchmarks/resnet50/README.md.
RESNET50 = [
    Throughput((1, *IMAGE), 3119),
    Throughput((4, *IMAGE), 7062, bounded=True),
    Throughput((32, *IMAGE), 13542, bounded=True),
    Throughput((80, *IMAGE), 15541),
]
# Sequence 128: graphcore/PopRT, benchmarks/bert/README.md. Sequence 256: examples/bert/README.md
# there, with a fused GELU for fp16; that page names neither its chip nor its partials.
BERT_BASE = [
    Throughput((16, 128), 4817, bounded=True),
    Throughput((128, 128), 5672, bounded=True),
    Throughput((1, 256), 766),
    Throughput((4, 256), 1352),
    Throughput((16, 256), 1657),
    Throughput((1, 256), 432, precision="model"),
    Throughput((2, 256), 525, precision="model"),
]
BERT_OVERFLOWS = {"model": 4, "fp16": 32}  # among powers of two, from that page too
BERT_LARGE = [Throughput((18, 128), 1473)]
# Cycles on Graphcore's own simulator of a Mk2, for halves with float32 partials and a scaled add:
# graphcore/poplibs, tests/benchmark_results.csv, before commit 3a650a11.
POPLIBS_CYCLES = {
    (200, 64, 10000): 10128,
    (200, 256, 10000): 31355,
    (200, 512, 10000): 51094,
    (600, 256, 10000): 64309,
    (1000, 256, 10000): 93032,
    (1000, 512, 10000): 178134,
}
# Target, IPUs, precision, shape, and whether BERT-base must fit.
BERT_FITS = [
    ("mk2", 1, "model", (1, 256), True),
    ("mk2", 1, "fp16", (256, 256), False),
    ("mk2", 1, "fp16", (128, 128), True),
    ("mk1", 1, "model", (1, 256), False),
    ("mk1", 4, "model", (1, 256), True),
]


def profile(model: Model, shape: tuple[int, ...], device: Device, **chosen: Any) -> Profile:
    """Every dynamic input gets `shape`."""
    options = CompileOptions(**chosen)
    shapes = {spec.name: shape for spec in model.signature.inputs if not spec.is_static}
    compiled = CompiledModel(model, device, options).executable(shapes).compiled
    return describe(compiled, device.target, options)


def matmul(dtype: str, m: int, k: int, n: int) -> Model:
    kind = "float" if dtype == "float32" else dtype
    signature = f"({kind}[{m},{k}] a, {kind}[{k},{n}] b) => ({kind}[{m},{n}] y)"
    return load_model(parse(f"{signature} {{ y = MatMul(a, b) }}"))


def check_matmuls() -> Iterator[bool]:
    print("Matmul on a Bow, partials of the input's type: TFLOPS published, estimated, error")
    lines = Path(__file__).with_name("calibration_matmul.csv").read_text().splitlines()
    errors = []
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        m, k, n = (int(row[axis]) for axis in "mkn")
        found = profile(matmul(row["dtype"], m, k, n), (), Device("bow"), partials="fp16")
        published, estimated = float(row["tflops"]), 2e-12 * m * k * n / found.seconds
        error = estimated / published - 1
        errors.append(abs(error))
        print(f"  {row['dtype']} {m}x{k}x{n:<6}{published:8.1f}{estimated:8.1f}{error:+7.0%}")
    print(f"  median error {median(errors):.1%}, worst {max(errors):.1%}")
    yield median(errors) <= MEDIAN_ERROR and max(errors) <= WORST_ERROR

    print("Matmul on Graphcore's simulator of a Mk2: cycles published, estimated, ratio")
    for sizes, cycles in POPLIBS_CYCLES.items():
        estimated = profile(matmul("float16", *sizes), (), Device("mk2")).cycles
        print(f"  {'x'.join(map(str, sizes)):22}{cycles:8}{estimated:8}{estimated / cycles:7.2f}")


def check_throughput(name: str, source: ModelSource, points: list[Throughput]) -> Iterator[bool]:
    print(f"{name} on a C600, fp16 partials: samples/s published, estimated, ratio")
    model = load_model(source)
    for shape, published, bounded, precision in points:
        found = profile(model, shape, Device("c600"), precision=precision, partials="fp16")
        estimated = shape[0] / found.seconds
        ratio = estimated / published
        label = f"{'fp16' if precision == 'fp16' else 'fp32'} {'x'.join(map(str, shape))}"
        print(
            f"  {label:22}{published:8}{estimated:8.0f}{ratio:7.2f}",
            *["overflows"] * (not found.fits),
        )
        if bounded:
            yield found.fits and max(ratio, 1 / ratio) <= THROUGHPUT_FACTOR


def check_fits(source: ModelSource) -> Iterator[bool]:
    print("BERT-base: fits as expected, as estimated, share of the fullest tile")
    model = load_model(source)
    for target, ipus, precision, shape, expected in BERT_FITS:
        found = profile(model, shape, Device(target, ipus), precision=precision)
        share = found.memory.peak_tile_bytes / found.memory.tile_bytes
        label = f"{ipus} x {target}, precision={precision}, {shape[0]}x{shape[1]}"
        print(f"  {label:36}{expected!s:7}{found.fits!s:7}{share:5.0%}")
        yield found.fits == expected


def show_overflows(source: ModelSource) -> None:
    print("BERT-base at sequence 256 on a Mk2: smallest batch that overflows, published, estimated")
    model = load_model(source)
    for precision, published in BERT_OVERFLOWS.items():
        batch = 1
        while profile(model, (batch, 256), Device("mk2"), precision=precision).fits:
            batch *= 2
        print(f"  precision={precision:12}{published:8}{batch:8}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resnet50", type=Path)
    parser.add_argument("--bert-base", type=Path)
    paths = parser.parse_args()
    met = list(check_matmuls())
    if paths.resnet50:
        met += check_throughput("ResNet-50", paths.resnet50, RESNET50)
    if paths.bert_base:
        met += check_throughput("BERT-base", paths.bert_base, BERT_BASE)
        met += check_fits(paths.bert_base)
        show_overflows(paths.bert_base)
    with TemporaryDirectory() as folder:
        met += check_throughput("BERT-large", hollow_bert(Path(folder), 24, 1024), BERT_LARGE)
    print(f"{sum(met)} of {len(met)} bounds are met. These are estimates: no IPU was run.")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
