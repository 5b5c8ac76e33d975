"""Takes tiles over a whole product, in the order that keeps its operands in the caches.

for each chunk of rows                  which stays in the second cache
  for each panel of columns
    for each slab of the depth          whose weights are fetched from memory once
      for each tile of rows             and after the last slab, its epilogue
"""

import os
from collections.abc import Sequence
from functools import cache

from engine.jit.builder import UINT8, WORD
from engine.jit.calls import Call, Callee, Table, invoke
from engine.jit.codelet import codelet_call
from engine.jit.launch import SUMS, Schedule
from engine.jit.operand import Operand
from engine.jit.processor import Function, Processor
from engine.jit.rows import Rows
from engine.jit.tile import FULL_PACE, LANE_BYTES, ROW_BYTES, Tiling, tiles
from simulator.primitives.map import Map

SLAB_BYTES = int(os.environ.get("SLAB", 96)) << 10
CHUNK_BYTES = int(os.environ.get("CHUNK", 512)) << 10
LEAST_CHUNK_ROWS, MOST_CHUNK_ROWS = int(os.environ.get("LEAST", 64)), 264
WIDEST_PANEL = 64
SLAB_WORDS = 3  # where its runs begin and end, and the size of its weights


def product_call(
    tiling: Tiling,
    rows: Rows,
    panels: Operand,
    epilogue: Map,
    matrices: Sequence[Operand],
    schedule: Schedule,
) -> Call:
    """`matrices` are the epilogue's inputs after the sums, and then its output."""
    row_count = matrices[-1].shape[-2]
    sums = Operand.dense(SUMS, tiling.format.sum_type, row_count, tiling.width)
    (lines, places), slabs = rows.entries(), _slabs(tiling, rows)
    return Call(
        _driver(tiling.processor),
        [rows.x, panels],
        Table.of(lines),
        Table.of(places),
        len(places),
        slabs,
        slabs.end,
        rows.padding(rows.x.shape[-1] + WIDEST_PANEL),
        tiles(tiling),
        tiling.height,
        tiling.width,
        _chunk_rows(tiling, rows, row_count),
        codelet_call(tiling.processor, epilogue, [sums, *matrices], schedule),
    )


def _even_part(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return -(-total // -(-total // max(1, most)))


def _chunk_rows(tiling: Tiling, rows: Rows, row_count: int) -> int:
    row_bytes = rows.x.shape[-1] * rows.x.dtype.itemsize
    most = min(max(CHUNK_BYTES // row_bytes, LEAST_CHUNK_ROWS), MOST_CHUNK_ROWS)
    return _even_part(-(-row_count // tiling.height), most // tiling.height) * tiling.height


def _slabs(tiling: Tiling, rows: Rows) -> Table:
    """A slab is several short runs, or a part of a long one."""
    format = tiling.format
    steps = 1 if format.is_depthwise else -(-rows.x.shape[-1] // format.step)
    weight_bytes, row_bytes = format.step_bytes * tiling.width, format.step * rows.x.dtype.itemsize
    most_steps = SLAB_BYTES // max(1, weight_bytes)
    run_steps = _even_part(steps, most_steps)
    runs = [
        (offset + first * row_bytes, bits, min(run_steps, steps - first) * row_bytes)
        for offset, bits in rows.taps()
        for first in range(0, steps, run_steps)
    ]
    size = _even_part(len(runs), most_steps // run_steps)
    slabs = [runs[first : first + size] for first in range(0, len(runs), size)]
    words: list[Table | int] = []
    for slab in slabs:
        table = Table(word for run in slab for word in run)
        words += table, table.end, sum(length for *_, length in slab) // row_bytes * weight_bytes
    return Table(words)


@cache
def _driver(processor: Processor) -> Function:
    code = Callee(processor)
    x, panels = code.operand(UINT8), code.operand(UINT8)
    lines, places, line_length, slabs, slabs_end, padding = code.arguments(6)
    tile_functions, height, width, chunk, epilogue = code.arguments(5)
    entries = code.stack(MOST_CHUNK_ROWS * ROW_BYTES)
    sums, sum_bytes = code.stack(MOST_CHUNK_ROWS * WIDEST_PANEL * LANE_BYTES), width * LANE_BYTES
    # With one slab, every tile can have the same few lines of the cache.
    sums_stride = (slabs_end - slabs > SLAB_WORDS * WORD).where(sum_bytes, 0)

    for first in code.range(code.first_row, code.row_stop, chunk):
        count = (code.row_stop - first).at_most(chunk)
        for row in code.range(0, count):
            line = code.load(lines + (first + row) // line_length * ROW_BYTES, lanes=2)
            place = code.load(places + (first + row) % line_length * ROW_BYTES, lanes=2)
            code.store(entries + row * ROW_BYTES, line + place)
        pace = code.constant(FULL_PACE) // ((count + height - 1) // height)

        for column in code.range(code.first_column, code.column_stop, width):
            column_stop = (column + width).at_most(code.column_stop)
            weights = code.variable(panels.address + column // width * panels.row_stride)
            for slab in code.range(slabs, slabs_end, SLAB_WORDS * WORD):
                runs, runs_end, slab_bytes = code.words(slab, SLAB_WORDS)
                ahead = code.variable(weights.value + slab_bytes)
                for row in code.range(0, count, height):
                    rows, out = (count - row).at_most(height), sums + row * sums_stride
                    code.call(
                        code.load(tile_functions + (rows - 1) * WORD),
                        *(weights.value, ahead.value, pace),
                        *(x.address, entries + row * ROW_BYTES, runs, runs_end, padding, column),
                        *(out, slab - slabs),
                    )
                    ahead.value += slab_bytes * pace // FULL_PACE
                    with code.when(slabs_end.equals(slab + SLAB_WORDS * WORD)):
                        top = first + row
                        corner = top * sum_bytes + column * LANE_BYTES
                        code.store(code.addresses + SUMS * WORD, out - corner)
                        invoke(epilogue, code.addresses, top, top + rows, column, column_stop)
                weights.value += slab_bytes
    return code.compile()
