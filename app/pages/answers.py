"""Whether it fits, how far to trust that, and what to do: the words of the report and terminal."""

from typing import NamedTuple

from app.pages.units import BYTES, counted, figure, portion, times
from engine.profile.records import Profile, Remedy, Review, Sweep, SweepPoint

TONES = {"fits": "good", "at_risk": "warn", "overflows": "bad"}
WORDS = {"fits": "fits", "at_risk": "at risk", "overflows": "overflows"}
CLOSE = 0.1  # of a tile: so near the limit, what the estimate leaves out can decide
TIMES_TRUST = "Where speeds are published, estimates were within a factor of 1.4."
UNTRIED = "Memory does not rise smoothly with the batch, so profile the one that you will use."
NO_SPEED = "No speed is given, as only a part of the run can be timed."


class Answer(NamedTuple):
    brief: str
    detail: str


def tone(profile: Profile) -> str:
    return "warn" if profile.fits and not profile.has_speed else TONES[profile.verdict]


def headline(profile: Profile) -> str:
    device = counted(profile.ipus, f"{profile.target} IPU")
    if not profile.fits:
        return f"Does not fit on {device}"
    if profile.batch == 0:
        return "The batch is empty"
    if profile.verdict == "at_risk":
        return f"At risk of overflowing on {device}"
    if not profile.complete:
        return f"Fits on {device}, up to a shape that depends on data"
    return f"Fits on {device}" + (", but leaves work to the host" if profile.uses_host else "")


def fullest_tile(profile: Profile) -> str:
    memory = profile.memory
    spare = memory.tile_bytes - memory.peak_tile_bytes
    margin = f"{BYTES(spare)} to spare" if profile.fits else f"{BYTES(-spare)} too much"
    words = (
        f"Tile {memory.peak_tile} of IPU {memory.peak_ipu} is the fullest. It needs "
        f"{memory.peak_tile_bytes:,} bytes and has {memory.tile_bytes:,}: {margin}."
    )
    if memory.peak_step is None:
        return words
    return (
        f"{words} The peak is at step {memory.peak_step}, {profile.steps[memory.peak_step].name}."
    )


def trust(profile: Profile) -> Answer:
    brief, detail = _trust_in_fit(profile) if profile.fits else _trust_in_overflow(profile)
    return Answer(brief, f"{detail} {TIMES_TRUST}" if profile.has_speed else detail)


def _trust_in_fit(profile: Profile) -> Answer:
    memory = profile.memory
    if profile.batch == 0:
        return Answer("It says nothing of a real run.", "Little but weights and code is counted.")
    if not profile.complete:
        return Answer("Only in part.", "The steps that are left out could overflow.")
    at_worst = (
        "With the hungriest plans that Poplar is likely to pick, it needs "
        f"{portion(memory.cautious_tile_bytes, memory.tile_bytes, 'a tile')}."
    )
    if profile.verdict == "at_risk":
        published = "Of the published runs with this verdict, some fitted and some overflowed."
        return Answer("It could go either way.", f"{at_worst} {published}")
    if memory.cautious_tile_bytes > (1 - CLOSE) * memory.tile_bytes:
        left_out = "Gaps between allocations and the real size of code could take the rest."
        return Answer("Likely, but close to the limit.", f"{at_worst} {left_out}")
    return Answer("There is a wide margin.", at_worst)


def _trust_in_overflow(profile: Profile) -> Answer:
    memory = profile.memory
    needs = f"It needs {portion(memory.peak_tile_bytes, memory.tile_bytes, 'a tile')}"
    if profile.safe_memory_proportion:
        why = "with the plans chosen here. Poplar's own may be smaller."
        return Answer("Likely, but it depends on the plans.", f"{needs} {why}")
    if memory.peak_tile_bytes < (1 + CLOSE) * memory.tile_bytes:
        why = "and Poplar may avoid some of the copies that are counted here."
        return Answer("Likely, but close to the limit.", f"{needs}, {why}")
    return Answer("It is far over the limit.", f"{needs}, and no memory proportion was found safe.")


def action(review: Review) -> Answer:
    profile = review.profile
    brief, detail = _way_on(review) if profile.verdict == "fits" else _way_out(review)
    sentences = [detail]
    if any("fp16" in remedy.change for remedy in changes_tried(review)):
        sentences.append("Half precision changes the answers, so check them.")
    if profile.batch and profile.has_speed:
        sentences.append("To search the batch as well, run ipuserve advise.")
    return Answer(brief, " ".join(sentences))


def _way_on(review: Review) -> Answer:
    profile = review.profile
    if profile.batch == 0:
        return Answer("Give a batch of 1 or more.", "There is no speed without samples.")
    if not profile.complete:
        return Answer("Profile the rest as a model of its own.", NO_SPEED)
    if profile.uses_host:
        return Answer("Time the host's work on the host.", NO_SPEED)
    if not profile.cycles:
        return Answer("No change is needed.", "The chip has nothing to compute.")
    if not review.suggestions:
        return Answer(
            "Keep it.", "No precision or number of IPUs that was tried is clearly better."
        )
    first = review.suggestions[0]
    gain = times(first.samples_per_second, profile.samples_per_second)
    return Answer("No change is needed.", f"Consider {first.change}, for {gain} the throughput.")


def _way_out(review: Review) -> Answer:
    profile, changes = review.profile, changes_tried(review)
    if proportion := profile.safe_memory_proportion:
        detail = "That is the share of a tile in which a matmul or convolution may work."
        return Answer(f"It fits with available_memory_proportion={proportion}.", detail)
    if safe := [remedy.change for remedy in changes if remedy.verdict == "fits"]:
        return Answer(f"Use {safe[0]}.", "That was checked to fit.")
    if changes:
        return Answer(f"Try {changes[0].change}.", "That ends the overflow, but is at risk.")
    return Answer("No remedy that was checked makes it fit.", "Try smaller inputs.")


def changes_tried(review: Review) -> list[Remedy]:
    """The smallest that end an overflow, and then those of the advice."""
    both = (*review.profile.remedies, *review.suggestions)
    return list({remedy.change: remedy for remedy in both}.values())


def sweep_scope(sweep: Sweep, *, complete: bool) -> str:
    reach = "" if complete else ", up to a shape that depends on data"
    tried = f"Of the {len(sweep.points)} batches tried" if sweep.points[1:] else "At its one batch"
    return f"{tried}{reach}:"


def sweep_summary(sweep: Sweep, *, with_speed: bool) -> list[str]:
    """Sentences that hold of the batches that were tried, and maybe of no other."""
    largest, safe = sweep.largest_batch, sweep.largest_safe_batch
    if not largest:
        return ["No batch fits."]
    if sweep.limited_by_memory:
        summary = [f"The largest batch that fits is {largest:,}."]
    else:
        summary = [f"Batch {largest:,} fits, and no larger one was compiled."]
    if safe < largest:
        summary.append(f"Above {safe:,} it is at risk." if safe else "None is safe.")
    if gaps := [f"{p.batch:,}" for p in sweep.points if p.batch < largest and not p.fits]:
        summary.append(f"It overflows at {', '.join(gaps)}, although a larger batch fits.")
    if with_speed:
        best, *safer = fastest_points(sweep)
        summary.append(f"The best throughput is {_rate_at(best)}.")
        summary += [f"That is at risk. The best that is safe is {_rate_at(p)}." for p in safer]
    return summary


def _rate_at(point: SweepPoint) -> str:
    return f"at batch {point.batch:,}, with {figure(point.samples_per_second)} samples a second"


def fastest_points(sweep: Sweep) -> list[SweepPoint]:
    """The fastest that does not overflow; if that is at risk, also the fastest that is safe."""
    ranked = sorted((p for p in sweep.points if p.fits), key=lambda p: -p.samples_per_second)
    safe = [point for point in ranked if point.verdict == "fits"]
    return list(dict.fromkeys(ranked[:1] + safe[:1]))
