"""Estimated times, beside published ones."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from benchmarks.calibration.points import arithmetic, read_table, simulated
from engine.frontend.load import load_model
from engine.frontend.model import Model
from simulator import Device
from tests.support.models import parse

MEDIAN_ERROR, WORST_ERROR, THROUGHPUT_FACTOR = 0.10, 0.30, 1.4
GAIN_OF_FOUR_IPUS = 2.5


class Throughput(NamedTuple):
    sizes: tuple[int, ...]
    samples_per_second: int
    bounded: bool = False
    precision: str = "fp16"
    proportion: float = 0.6


# Batches 4 and 32: bytedance/ByteMLPerf, byte_infer_perf/general_perf/reports/IPU, on a C600.
# Batches 1 and 80: graphcore/PopRT, benchmarks/resnet50/README.md.
RESNET50 = [
    Throughput((1,), 3119),
    Throughput((4,), 7062, bounded=True),
    Throughput((32,), 13542, bounded=True),
    Throughput((80,), 15541),
]
# Sequence 128: graphcore/PopRT, benchmarks/bert/README.md. Sequence 256: examples/bert/README.md
# there, with a fused GELU for fp16; that page names neither its chip nor its partials.
BERT_BASE = [
    Throughput((16, 128), 4817, bounded=True, proportion=0.4),
    Throughput((128, 128), 5672, bounded=True, proportion=0.4),
    Throughput((1, 256), 766),
    Throughput((4, 256), 1352),
    Throughput((16, 256), 1657),
    Throughput((1, 256), 432, precision="fp32"),
    Throughput((2, 256), 525, precision="fp32"),
]
BERT_LARGE = [Throughput((18, 128), 1473, proportion=0.15)]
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


def matmul(dtype: str, m: int, k: int, n: int) -> Model:
    kind = "float" if dtype == "float32" else dtype
    signature = f"({kind}[{m},{k}] a, {kind}[{k},{n}] b) => ({kind}[{m},{n}] y)"
    return load_model(parse(f"{signature} {{ y = MatMul(a, b) }}"))


def check_matmuls() -> Iterator[bool]:
    print("Matmul on a Bow, partials of the input's type: TFLOPS published, estimated, error")
    errors = []
    for row in read_table("matmul.csv"):
        m, k, n = (int(row[axis]) for axis in "mkn")
        found = simulated(matmul(row["dtype"], m, k, n), (), Device("bow"), partials="fp16")
        published, estimated = float(row["tflops"]), 2e-12 * m * k * n / found.seconds
        error = estimated / published - 1
        errors.append(abs(error))
        print(f"  {row['dtype']} {m}x{k}x{n:<6}{published:8.1f}{estimated:8.1f}{error:+7.0%}")
    print(f"  median error {median(errors):.1%}, worst {max(errors):.1%}")
    yield median(errors) <= MEDIAN_ERROR and max(errors) <= WORST_ERROR

    print("Matmul on Graphcore's simulator of a Mk2: cycles published, estimated, ratio")
    for sizes, cycles in POPLIBS_CYCLES.items():
        estimated = simulated(matmul("float16", *sizes), (), Device("mk2")).estimate.cycles
        print(f"  {'x'.join(map(str, sizes)):22}{cycles:8}{estimated:8}{estimated / cycles:7.2f}")


def check_throughput(name: str, model: Model, points: list[Throughput]) -> Iterator[bool]:
    print(f"{name} on a C600, fp16 partials: samples/s published, estimated, ratio")
    for sizes, published, bounded, precision, proportion in points:
        options = arithmetic(precision) | {"available_memory_proportion": proportion}
        found = simulated(model, sizes, Device("c600"), **options)
        estimated = found.samples_per_second(sizes[0])
        ratio = estimated / published
        label = f"{precision} {'x'.join(map(str, sizes))}"
        print(f"  {label:22}{published:8}{estimated:8.0f}{ratio:7.2f}  {found.verdict}")
        if bounded:
            yield found.fits and max(ratio, 1 / ratio) <= THROUGHPUT_FACTOR


def check_pipeline(bert_base: Model) -> Iterator[bool]:
    print("BERT-base at 8x128 on Mk2s: samples/s with a full pipeline, and against one IPU")
    rates = {
        ipus: simulated(bert_base, (8, 128), Device("mk2", ipus)).samples_per_second(8)
        for ipus in (1, 2, 4)
    }
    for ipus, rate in rates.items():
        print(f"  {ipus:<22}{rate:8.0f}{rate / rates[1]:7.2f}")
    yield rates[4] >= GAIN_OF_FOUR_IPUS * rates[1]
