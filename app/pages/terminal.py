"""A profile as tables in the terminal. Every string is wrapped in `Text`, so none is markup."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from app.pages import findings
from app.pages.units import BYTES, SECONDS, figure, share
from engine.profile.records import Advice, Profile, Sweep

COLOURS = {"good": "green", "warn": "yellow", "bad": "red"}
TENSORS_LISTED = 5


def print_profile(profile: Profile, name: str) -> None:
    console = Console()
    for part in _parts(profile, name):
        console.print(part)
        console.print()
    console.print(_text(profile.note, "dim"))


def print_advice(advice: Advice, model: Path) -> None:
    console = Console()
    if not advice.choices:
        console.print(_text("Nothing fits within these bounds. Allow more IPUs, or more time."))
        return
    numbered = list(enumerate(advice.choices, 1))
    headings = [">", "Verdict", ">IPUs", "Precision", "Partials", ">Proportion", ">Batch"]
    rows = (
        (
            str(number),
            findings.WORDS[choice.verdict],
            str(choice.ipus),
            choice.precision,
            choice.partials,
            str(choice.available_memory_proportion),
            f"{choice.batch:,}",
            SECONDS(choice.seconds),
            figure(choice.samples_per_second),
        )
        for number, choice in numbered
    )
    console.print(_table([*headings, ">One run", ">Samples/s"], rows, gap=0))
    console.print()
    for number, choice in numbered:
        command = f"{number}  ipuserve profile {shlex.quote(str(model))} {choice.flags}"
        console.print(_text(command), soft_wrap=True)  # unbroken, to be pasted
    console.print()
    console.print(_text(advice.note, "dim"))


def _parts(profile: Profile, name: str) -> Iterator[RenderableType]:
    verdict = findings.verdict(profile)
    yield _lines(
        _text(name, "bold"),
        _text("  ".join(f"{input} {shape}" for input, shape in profile.shapes.items())),
        _text(" ".join(findings.settings(profile)), "dim"),
    )
    yield _lines(
        _text(verdict.headline, f"bold {COLOURS[verdict.tone]}"),
        _text(verdict.detail),
        *map(_text, filter(None, dict.fromkeys([verdict.advice, *profile.assumptions]))),
    )
    if not profile.fits:
        yield _remedies(profile)
    yield _table(["Estimates", ">", ""], findings.headlines(profile))
    if profile.cycles:
        yield from _time(profile)
    if tensors := profile.memory.largest_tensors[:TENSORS_LISTED]:
        rows = ((t.name, f"{t.datatype} {t.shape}", BYTES(t.bytes)) for t in tensors)
        yield _table(["Largest tensors at the peak", "Type", ">Size"], rows)
    if profile.sweep:
        yield from _sweep(profile.sweep)


def _remedies(profile: Profile) -> RenderableType:
    if not profile.remedies:
        return _text("No remedy that was checked makes it fit.")
    rows = (
        (r.change, findings.WORDS[r.verdict], BYTES(r.peak_tile_bytes), SECONDS(r.seconds))
        for r in profile.remedies
    )
    return _table(["Checked to fit, each on its own", "Verdict", ">Fullest tile", ">One run"], rows)


def _time(profile: Profile) -> Iterator[Table]:
    def cost(cycles: int) -> tuple[str, str]:
        return SECONDS(cycles / profile.clock_hz), share(cycles, profile.cycles)

    phases = zip(findings.PHASES, findings.phase_cycles(*profile.steps), strict=True)
    yield _table(["Phase", ">Time", ">Share"], ((name, *cost(cycles)) for name, cycles in phases))
    steps = findings.costliest_steps(profile)
    rows = ((step.name, step.op, *cost(step.cycles)) for step in steps)
    yield _table(["Costliest ONNX nodes", "Primitive", ">Time", ">Share"], rows)


def _sweep(sweep: Sweep) -> Iterator[RenderableType]:
    rows = (
        (
            f"{point.batch:,}",
            findings.WORDS[point.verdict],
            BYTES(point.peak_tile_bytes),
            SECONDS(point.seconds),
            figure(point.samples_per_second),
        )
        for point in sweep.points
    )
    yield _table([">Batch", "Verdict", ">Fullest tile", ">One run", ">Samples a second"], rows)
    yield _text(findings.sweep_summary(sweep), "bold")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], gap: int = 1) -> Table:
    """A heading that begins with ">" is that of a column of numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, gap))
    for heading in headings:
        if heading.startswith(">"):
            table.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _lines(*lines: Text) -> Text:
    return Text("\n").join(lines)


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def printable(words: str) -> str:
    """Control characters in a model's names are spelled out, or the terminal would obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in words)
