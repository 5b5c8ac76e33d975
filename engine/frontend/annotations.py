"""How a builder's notes travel inside a standard ONNX file. The attribute names are PopART's."""

from simulator.ir.program import Mark

DEBUG_ID = "__debug_info_id"  # a node's attribute: a line of the table below, counted from 0
DEBUG_TABLE = "ipuserve.built_at"  # the model's metadata: `file:line`, one to a line
MARK = "__recompute_output_in_backward_pass"  # a node's attribute: one of these
MARK_CODES: dict[int, Mark] = {1: "checkpoint", 2: "recompute"}
