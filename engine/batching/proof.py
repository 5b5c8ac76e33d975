"""The proof that a program for several rows computes, for each, what the program for one would.

The two unoptimised traces are walked in step. They must be the same primitives, wired the same
way, and every merged tensor must be a `Stacking` of its solo twin. A primitive's `rows` rule shows
that it mixes no rows; the comparison shows that no parameter or constant depends on how many
there are. Whatever cannot be shown is declined.
"""

from collections.abc import Sequence

import numpy as np

from engine.batching.stacking import Stacking, batch_axis, find_stacking, identical
from engine.batching.verdict import Verdict
from engine.frontend.stage import Stage
from simulator.dtypes import Array
from simulator.primitives.gather import Gather
from simulator.primitives.view import Broadcast, Reshape, Slice
from simulator.program import Node, Origin, Value
from simulator.rows import RowsMix, shared

PROVED = Verdict(True, "every row stays independent of the others")
VARIES = "what it computes depends on the number of rows"


def prove(solo: Stage, merged: Stage, rows: int) -> Verdict:
    """Both stages have every constant folded. `solo` was traced for one row."""
    for stage in (solo, merged):
        if not stage.is_last:
            waiting = stage.host_calls[0].node if stage.host_calls else stage.waiting[0]
            return _stopped_at(waiting.origin, "a shape there depends on the data")

    walk = _Walk(solo.program.inputs, merged.program.inputs, rows)
    for one, many in zip(solo.program.nodes, merged.program.nodes, strict=False):
        try:
            walk.step(one, many)
        except RowsMix as mix:
            return _stopped_at(many.origins[0], str(mix))
    steps = sorted((solo.program.nodes, merged.program.nodes), key=len)
    if unmatched := steps[1][len(steps[0]) :]:
        return _stopped_at(unmatched[0].origins[0], VARIES)

    for symbol, place in merged.places.items():
        if not (
            isinstance(place, int)
            and place == solo.places[symbol]
            and walk.is_one_per_row(solo.program.outputs[place], merged.program.outputs[place])
        ):
            reason = f"the first axis of output {symbol.name!r} is not the rows of the inputs"
            made_by = isinstance(place, int) and merged.program.producers.get(
                merged.program.outputs[place]
            )
            return _stopped_at(made_by.origins[0], reason) if made_by else Verdict(False, reason)
    return PROVED


def _stopped_at(origin: Origin, reason: str) -> Verdict:
    return Verdict(False, f"stopped at {origin}: {reason}", origin.name)


class _Walk:
    def __init__(self, solo: Sequence[Value], merged: Sequence[Value], rows: int) -> None:
        self.rows = rows
        self.by_row = Stacking(rows, axis=0, extent=1, run=1)
        self.twins = dict(zip(merged, solo, strict=True))
        self.stackings = dict.fromkeys(merged, self.by_row)

    def step(self, one: Node, many: Node) -> None:
        if type(one.primitive) is not type(many.primitive) or (
            (len(one.inputs), len(one.outputs)) != (len(many.inputs), len(many.outputs))
        ):
            raise RowsMix(VARIES)
        picks_rows = self._gathers_along_batch(many)
        pairs = list(zip(one.inputs, many.inputs, strict=True))[: 1 if picks_rows else None]
        stackings = [self._operand(solo, merged, many.inputs) for solo, merged in pairs]
        labels = [
            stacking.labels(value.ndim) if stacking else shared(value.ndim)
            for stacking, value in zip(stackings, many.inputs, strict=False)
        ]
        if picks_rows:
            labels.append(shared(many.inputs[1].ndim))
        results = many.primitive.rows(many, labels)
        for solo, merged, own in zip(one.outputs, many.outputs, results, strict=True):
            if solo.dtype != merged.dtype:
                raise RowsMix(VARIES)
            self.twins[merged] = solo
            self.stackings[merged] = find_stacking(own, solo.shape, merged.shape, self.rows)
        if not self._same_parameters(one, many) or (picks_rows and not self._same_picks(one, many)):
            raise RowsMix(VARIES)

    def is_one_per_row(self, solo: Value, merged: Value) -> bool:
        try:
            return self._operand(solo, merged, ()) == self.by_row
        except RowsMix:
            return False

    def _operand(self, solo: Value, merged: Value, siblings: Sequence[Value]) -> Stacking | None:
        """How an operand is stacked. None: it is a constant that all rows share."""
        if self.twins.get(merged) is solo:
            return self.stackings[merged]
        if solo.constant is None or merged.constant is None or solo.dtype != merged.dtype:
            raise RowsMix(VARIES)
        if solo.constant is merged.constant:
            return None
        one, many = solo.constant.evaluate(), merged.constant.evaluate()
        if identical(one, many):
            return None
        if solo.shape != merged.shape:
            axis = batch_axis(solo.shape, merged.shape, self.rows)
            extent = solo.shape[axis]
            # A constant has no labels of its own: try those of the tensor that it meets.
            met = [self.stackings[value] for value in siblings if value in self.stackings]
            run = next((other.run for other in met if other.extent == extent), extent)
            if (stacking := Stacking(self.rows, axis, extent, run)).repeats(one, many):
                return stacking
        raise RowsMix("it reads a value that is computed from the number or position of the rows")

    def _same_parameters(self, one: Node, many: Node) -> bool:
        match one.primitive, many.primitive:
            case Reshape() | Broadcast(), _:
                return True  # their one parameter is their result's shape, which is checked
            case Slice(solo), Slice(merged):
                axis = self.stackings[many.inputs[0]].axis
                others = solo[:axis] + solo[axis + 1 :] == merged[:axis] + merged[axis + 1 :]
                kept = (np.array(ranges[axis], np.intp) for ranges in (solo, merged))
                return others and self._same_positions(many, *kept)
            case solo, merged:
                return solo == merged

    def _gathers_along_batch(self, node: Node) -> bool:
        """Exporters index a flattened mask so, with constant indices that differ for each row."""
        return (
            isinstance(node.primitive, Gather)
            and node.inputs[1].constant is not None
            and node.primitive.axis == self.stackings[node.inputs[0]].axis
        )

    def _same_picks(self, one: Node, many: Node) -> bool:
        solo, merged = one.inputs[1].constant, many.inputs[1].constant
        if solo is None or merged is None:
            return False
        return self._same_positions(many, solo.evaluate(), merged.evaluate())

    def _same_positions(self, node: Node, solo: Array, merged: Array) -> bool:
        """Whether indices along the batch axis take from each row what the solo indices take."""
        source, result = self.stackings[node.inputs[0]], self.stackings[node.outputs[0]]
        indices = Stacking(self.rows, result.axis - source.axis, result.extent, result.run)
        return indices.repeats(np.arange(source.extent)[solo], source.positions[merged])
