"""Build a model with one Add, and run it on a simulated IPU."""

import numpy as np

from engine import AnchorReturnType, Builder, DataFlow, InferenceSession
from simulator import Device

builder = Builder()
a = builder.add_input_tensor("float32", [2])
b = builder.add_input_tensor("float32", [2])
total = builder.ai_onnx(9).add([a, b])
builder.add_output_tensor(total)

session = InferenceSession(
    builder.get_model_proto(),
    dataflow=DataFlow(batches_per_step=1, anchors={total: AnchorReturnType("All")}),
    device=Device(ipus=1),
)
session.prepare()
x = np.array([2, 4], np.float32)
print(total, "=", session.run({a: x, b: x})[total])
