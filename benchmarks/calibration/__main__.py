"""Prints the simulator's estimates beside published figures. No inference is run.

    python -m benchmarks.calibration [--models FOLDER] [--resnet50 FILE] [--bert-base FILE]

It builds a graph of the size of each published model. To use real exports in their place, give a
folder of NAME/model.onnx, with the names of memory.csv. They need a dynamic batch axis, and BERT a
dynamic sequence too. It exits with 1 if a figure that has a bound misses it.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.calibration import times, verdicts
from benchmarks.calibration.networks import BUILDERS
from engine.frontend.load import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path)
    parser.add_argument("--resnet50", type=Path)
    parser.add_argument("--bert-base", type=Path)
    given = vars(parser.parse_args())
    with TemporaryDirectory() as scratch:
        models = {}
        for name, build in BUILDERS.items():
            path = given.get(name) or (given["models"] and given["models"] / name / "model.onnx")
            if not path:
                Path(scratch, name).mkdir()
                path = build(Path(scratch, name))
            models[name] = load_model(path)
        met = [
            *times.check_matmuls(),
            *times.check_throughput("ResNet-50", models["resnet50"], times.RESNET50),
            *times.check_throughput("BERT-base", models["bert_base"], times.BERT_BASE),
            *times.check_throughput("BERT-large", models["bert_large"], times.BERT_LARGE),
            *times.check_pipeline(models["bert_base"]),
            *verdicts.check_fits(models["bert_base"]),
            *verdicts.check_verdicts(models),
            *verdicts.check_largest_batches(models["resnet50"]),
        ]
    print(f"{sum(met)} of {len(met)} bounds are met. These are estimates: no IPU was run.")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
