"""The model that a new repository starts with."""

import onnx.parser

from app.repository.layout import MODEL_FILE
from app.repository.records import VersionRecord
from app.repository.store import Store, seal
from engine.options import CompileOptions

NAME = "add"
_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
add (float[2] a, float[2] b) => (float[2] sum) { [add] sum = Add(a, b) }
"""


def add_example(store: Store) -> None:
    with store.staging() as folder:
        (folder / MODEL_FILE).write_bytes(onnx.parser.parse_model(_MODEL).SerializeToString())
        seal(folder, VersionRecord(options=CompileOptions()))
        store.add_version(NAME, folder)
