"""An If whose branches come from sub-builders: Relu(b) if the condition holds, else a + b."""

import numpy as np

from engine import Builder, InferenceSession

builder = Builder()
a = builder.add_input_tensor("float32", [4, 4], "a")
b = builder.add_input_tensor("float32", [4, 4], "b")
condition = builder.add_input_tensor("bool", [], "condition")

add = builder.create_subgraph_builder()
add.add_input_tensor_from_parent_graph(a)
add.add_input_tensor_from_parent_graph(b)
add.add_output_tensor(add.ai_onnx(9).add([a, b]))

relu = builder.create_subgraph_builder()
relu.add_input_tensor_from_parent_graph(b)
relu.add_output_tensor(relu.ai_onnx(9).relu([b]))

[y] = builder.ai_onnx(9).logical_if([condition], 1, else_branch=add, then_branch=relu)
builder.add_output_tensor(y)

session = InferenceSession(builder.get_model_proto())
inputs = {a: np.full((4, 4), 1, np.float32), b: np.full((4, 4), -3, np.float32)}
for choice in (True, False):
    print(choice, session.run({**inputs, condition: np.array(choice)})[y][0])
