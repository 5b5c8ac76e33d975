"""Add, Mul, Add and Relu become one codelet, which also gives the first sum."""

import numpy as np

from engine import Builder, InferenceSession

builder = Builder()
ops = builder.ai_onnx(13)
a = builder.add_input_tensor("float32", [1, 2, 2, 3])
b = builder.add_input_tensor("float32", [1, 2, 2, 3])
m = builder.add_initialized_input_tensor(np.array([2, 1, 1], np.float32))
c = builder.add_initialized_input_tensor(np.array([3, 0, 0], np.float32))
s = ops.add([a, b])
y = ops.relu([ops.add([ops.mul([s, m]), c])])
builder.add_output_tensor(s)
builder.add_output_tensor(y)

session = InferenceSession(builder.get_model_proto())
x = np.repeat(np.array([0, 1, -1, -2], np.float32), 3).reshape(1, 2, 2, 3)
outputs = session.run({a: x, b: x})
print("steps:", [step.op for step in session.profile().steps])
print("s =", outputs[s].ravel().astype(int).tolist())
print("y =", outputs[y].ravel().astype(int).tolist())
