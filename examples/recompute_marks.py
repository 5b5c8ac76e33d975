"""Mark checkpoints in a diamond, and see what the annotator `all` would recompute."""

from engine import Builder, annotate_recompute

builder = Builder()
ops = builder.ai_onnx(9)
op1 = ops.exp([builder.add_input_tensor("float32", [8])], debug_name="op1")
op2 = ops.relu([op1], debug_name="op2")
op3 = ops.tanh([op1], debug_name="op3")
op4 = ops.add([op2, op3], debug_name="op4")
final = ops.reducesum([op4], debug_name="final")
for tensor in (op2, op3, final):
    builder.checkpoint_output(tensor)
builder.add_output_tensor(final)

for tensor, mark in annotate_recompute(builder.get_model_proto(), "all").items():
    print(tensor, mark)
