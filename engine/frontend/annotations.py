"""How a builder's notes travel inside a standard ONNX file. The attribute names are PopART's."""

from collections.abc import Mapping

from onnx import AttributeProto

from simulator.ir.program import Hints, Mark

DEBUG_ID = "__debug_info_id"  # a node's attribute: a line of the table below, counted from 0
DEBUG_TABLE = "ipuserve.built_at"  # the model's metadata: `file:line`, one to a line
MARK = "__recompute_output_in_backward_pass"  # a node's attribute: one of these
MARK_CODES: dict[int, Mark] = {1: "checkpoint", 2: "recompute"}
IPU = "__ipu_number"
MEMORY_PROPORTION = "__available_memory"
PARTIALS = "__partials_type"  # one of these, in either case
HALF_PARTIALS = {"half": True, "float": False}


def read_hints(attributes: Mapping[str, AttributeProto], outer: Hints) -> Hints:
    """A node's own hints, and for the rest those of the call, branch or loop that it is in.

    No answer depends on a hint, so one that makes no sense is passed over and the model still runs.
    """
    ipu, proportion, half_partials = outer
    if (it := attributes.get(IPU)) and it.type == it.INT and it.i >= 0:
        ipu = it.i
    # A MultiConv has lists, with an entry for each convolution. The first stands for all.
    if (it := attributes.get(MEMORY_PROPORTION)) and 0 < (share := [*it.floats, it.f][0]) <= 1:
        proportion = round(share, 6) or share  # as it was written, before it became a float32
    if it := attributes.get(PARTIALS):
        name = [*it.strings, it.s][0].decode(errors="replace").lower()
        half_partials = HALF_PARTIALS.get(name, half_partials)
    return Hints(ipu, proportion, half_partials)
