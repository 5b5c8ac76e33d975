"""What a profile comes to, in the words that the report and the terminal share."""

from collections import defaultdict
from dataclasses import asdict
from typing import NamedTuple

from app.pages.units import BYTES, SECONDS, counted, figure, share
from engine.profile.records import Profile, Step, Sweep

PHASES = ("compute", "exchange", "sync")
STEPS_LISTED = 10
TONES = {"fits": "good", "at_risk": "warn", "overflows": "bad"}
WORDS = {"fits": "fits", "at_risk": "at risk", "overflows": "overflows"}


class Summary(NamedTuple):
    tone: str  # good, warn or bad
    headline: str
    detail: str
    advice: str = ""


class Headline(NamedTuple):
    label: str
    value: str
    detail: str


class Kind(NamedTuple):
    """All the steps of one primitive."""

    op: str
    steps: int
    cycles: int


def verdict(profile: Profile) -> Summary:
    memory = profile.memory
    device = counted(profile.ipus, f"{profile.target} IPU")
    spare = memory.tile_bytes - memory.peak_tile_bytes
    margin = f"{BYTES(spare)} to spare" if profile.fits else f"{BYTES(-spare)} too much"
    detail = (
        f"Tile {memory.peak_tile} of IPU {memory.peak_ipu} is the fullest. It needs "
        f"{memory.peak_tile_bytes:,} bytes and has {memory.tile_bytes:,}: {margin}."
    )
    if memory.peak_step is not None:
        detail += (
            f" The peak is at step {memory.peak_step}, {profile.steps[memory.peak_step].name}."
        )
    if not profile.fits:
        return Summary("bad", f"Does not fit on {device}", detail)
    if profile.verdict == "at_risk":
        detail += (
            f" But Poplar may pick a plan that is nearly as fast and needs up to "
            f"{memory.cautious_tile_bytes:,} bytes."
        )
        return Summary("warn", f"At risk of overflowing on {device}", detail, _way_out(profile))
    if not profile.complete:
        return Summary("warn", f"Fits on {device}, up to a shape that depends on data", detail)
    return Summary("good", f"Fits on {device}", detail)


def _way_out(profile: Profile) -> str:
    if proportion := profile.safe_memory_proportion:
        return f"It fits with available_memory_proportion={proportion}."
    return "No memory proportion makes it safe. `ipuserve advise` finds what does."


def headlines(profile: Profile) -> list[Headline]:
    memory = profile.memory
    fullest, everything = memory.peak_tile_bytes, memory.peak_bytes
    capacity = memory.tile_bytes * profile.tiles_per_ipu * profile.ipus
    cycles = f"{profile.cycles:,} cycles at {figure(profile.clock_hz / 1e9)} GHz"
    loading = f"and {SECONDS(profile.load_seconds)} to load, once"
    run = "One run" if profile.complete else "Part of a run"
    pace = "with a full pipeline" if profile.ipus > 1 else "run after run"
    return [
        Headline(f"{run} on the chip", SECONDS(profile.seconds), cycles),
        Headline("Samples a second", figure(profile.samples_per_second), pace),
        Headline("Host transfer", SECONDS(profile.transfer_seconds), loading),
        Headline("Fullest tile", BYTES(fullest), _share_of(fullest, memory.tile_bytes)),
        Headline("All tiles", BYTES(everything), _share_of(everything, capacity)),
    ]


def _share_of(used_bytes: int, available_bytes: int) -> str:
    return f"{share(used_bytes, available_bytes)} of {BYTES(available_bytes)}"


def settings(profile: Profile) -> list[str]:
    """The options that bear on the figures, spelled as in a query."""
    device = {key: getattr(profile, key) for key in ("target", "ipus", "tiles_per_ipu")}
    options = device | asdict(profile.options)
    del options["enforce_memory"]
    return [f"{name}={value}".lower() for name, value in options.items()]


def phase_cycles(*steps: Step) -> list[int]:
    """The cycles that these steps spend in each of `PHASES`."""
    return [sum(getattr(step, f"{phase}_cycles") for step in steps) for phase in PHASES]


def costliest_steps(profile: Profile) -> list[Step]:
    working = (step for step in profile.steps if step.cycles)
    return sorted(working, key=lambda step: -step.cycles)[:STEPS_LISTED]


def costliest_kinds(profile: Profile) -> list[Kind]:
    cycles = defaultdict(list)
    for step in profile.steps:
        if step.cycles:
            cycles[step.op].append(step.cycles)
    kinds = (Kind(op, len(each), sum(each)) for op, each in cycles.items())
    return sorted(kinds, key=lambda kind: -kind.cycles)[:STEPS_LISTED]


def sweep_summary(sweep: Sweep) -> str:
    if not sweep.largest_batch:
        return "No batch fits."
    largest, safe = sweep.largest_batch, sweep.largest_safe_batch
    if sweep.limited_by_memory:
        summary = f"The largest batch that fits is {largest:,}."
    else:
        summary = f"Every batch up to {largest:,} fits. No larger one was compiled."
    if safe < largest:
        summary += f" Above {safe:,} it is at risk." if safe else " Even batch 1 is at risk."
    return summary
