"""Which model's requests go to which device next, and what becomes of them.

Models take turns. Work stays in its queue until a device can begin it, so that it can still be
merged, overtaken, cancelled or timed out. The one exception keeps devices busy between short jobs.
"""

import asyncio
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, cast

from app.logs import bugs
from app.pool.batcher import Batch
from app.pool.caches import arrival, sequence_of
from app.pool.channel import MAX_JOBS
from app.pool.device import Job, PoolDevice, log
from app.pool.errand import AHEAD
from app.pool.fingerprint import Outdated
from app.pool.generation import Generation
from app.pool.messages import Description, Infer, Inferred, Load, Step
from app.pool.model import PooledModel
from app.pool.queue import Request
from app.pool.settings import PoolSettings
from app.pool.stats import FailureReason, Times
from engine.batching.execution import Call, Execution, Tensors
from engine.errors import DeviceLost, EngineError, InternalError, Refusal, TimedOut, Unavailable
from engine.text.generation.decoder import Piece

SHORT_JOB_SECONDS = 0.025  # another job may be sent behind one that is expected to be this short
TICK_SECONDS = 0.05


@dataclass(slots=True)
class Reply(Times):
    """One request's outputs and time in the queue. The rest is of the whole run that served it."""

    outputs: Tensors
    ipu_cycles: int
    ipu_seconds: float
    batch_size: int


class Scheduler:
    def __init__(self, settings: PoolSettings) -> None:
        self.devices = [PoolDevice(id, settings, self) for id in range(settings.device_count)]
        self._loop = asyncio.get_running_loop()
        self._turns: dict[PooledModel, None] = {}  # those with a queue, the next to be served first
        self._soon: asyncio.Handle | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = 0.0

    def enqueue(self, model: PooledModel, request: Request, *, in_front: bool = False) -> None:
        model.queue.add(request, in_front=in_front)
        self._turns[model] = None
        self.dispatch_soon()

    def withdraw(self, model: PooledModel, request: Request) -> None:
        if request in model.queue:
            model.queue.remove(request)
            if not model.queue:
                del self._turns[model]

    def fail(
        self, model: PooledModel, request: Request, error: Exception, reason: FailureReason
    ) -> None:
        self.withdraw(model, request)
        if not request.future.done():
            request.future.set_exception(error)
            if request.is_inference:
                model.stats.add_failure(reason, time.monotonic_ns() - request.arrived_ns)

    def expire(self, model: PooledModel, request: Request) -> None:
        request.expired = True
        if request in model.queue:
            waited = (time.monotonic_ns() - request.arrived_ns) / 1e9
            error = TimedOut(f"request timeout expired after {waited:.3f} seconds in the queue")
            self.fail(model, request, error, "REJECTED")

    def demote(self, model: PooledModel, request: Request) -> None:
        if request in model.queue:
            model.queue.remove(request)
            model.queue.add(request)

    def dispatch_soon(self) -> None:
        """Dispatch once the requests that the event loop has read already are in their queues."""
        if self._soon is None:
            self._soon = self._loop.call_soon(self._dispatch)

    # Sending work.

    def _dispatch(self) -> None:
        self._soon = None
        while self._feed_idle_device() or self._send_ahead():
            pass
        if any(device.jobs for device in self.devices):
            self._wake_within(TICK_SECONDS)

    def _feed_idle_device(self) -> bool:
        idle = [device for device in self.devices if device.is_idle]
        for model in self._turns if idle else ():
            holders = [device for device in idle if model in device.residents]
            if not holders:
                roomiest = max(idle, key=lambda device: (device.free_bytes, -len(device.residents)))
                if self._is_worth_loading(model, roomiest):
                    roomiest.load(model)
                    return True
            elif model.queue.head.is_sequence and self._send_step(model, holders):
                return True
            elif batch := self._next_batch(model, len(idle)):
                self._send(holders[0], model, batch)
                return True
        return False

    def _send_step(self, model: PooledModel, idle: list[PoolDevice]) -> bool:
        """The model's sequences take one turn together. Each waits for the device that has its
        cache, and meanwhile lets the model's other requests pass."""
        waiting = sorted(model.queue.sequences(), key=arrival)
        for request in waiting:
            self.demote(model, request)
        homeless = [one for one in waiting if not any(one in it.caches for it in self.devices)]
        share = homeless[: math.ceil(len(homeless) / len(idle))]
        for device in sorted(idle, key=lambda device: device.caches.bytes):
            if step := device.caches.next_step(model, share):
                device.evict()
                self._send(device, model, Batch(step, []))
                return True
        return False

    def _is_worth_loading(self, model: PooledModel, device: PoolDevice) -> bool:
        """Its requests do not wait for that copy: they go to whichever device is ready first."""
        holders = [other for other in self.devices if model in other.residents]
        if not holders:
            return True
        jobs = (job for holder in holders for job in holder.jobs if job.model is model)
        if not model.can_spread or any(isinstance(job.task, Load) for job in jobs):
            return False
        # Evicting for a second copy pays only once waiting has cost as much as loading would.
        waited = (time.monotonic_ns() - model.queue.head.arrived_ns) / 1e9
        return device.free_bytes >= model.weight_bytes or waited > model.load_seconds

    def _send_ahead(self) -> bool:
        """Only the model whose turn it is, or a flood would leave no device idle for others."""
        if not self._turns:
            return False
        model = next(iter(self._turns))
        for device in self.devices:
            if (
                model in device.residents
                and 0 < len(device.jobs) < MAX_JOBS
                and _is_short(device.jobs[0])
                # With less of a backlog, waiting makes for a larger batch.
                and len(model.queue) >= len(device.jobs[0].requests)
                and model.queue.head.work is not None
                and (batch := self._next_batch(model, 1))
            ):
                self._send(device, model, batch)
                return True
        return False

    def _next_batch(self, model: PooledModel, devices: int) -> Batch | None:
        if model.queue.head.is_sequence:
            return None
        batch = model.batcher.next_batch(devices, may_wait=model.is_open)
        if isinstance(batch, Batch):
            return batch
        self._wake_within(batch)
        return None

    def _send(self, device: PoolDevice, model: PooledModel, batch: Batch) -> None:
        requests, groups = batch
        for request in requests:
            model.queue.remove(request)
            if request.errand and request.level != AHEAD:
                request.errand.first_run_ns = request.errand.first_run_ns or time.monotonic_ns()
        del self._turns[model]
        if model.queue:
            self._turns[model] = None
        device.residents.move_to_end(model)
        match requests[0].work:
            case None:
                _settle(requests[0], None)
            case Call():
                calls = cast(list[Call], [request.work for request in requests])
                expected = model.batcher.request_seconds * len(calls)
                tokens = [request.tokens for request in requests if request.tokens is not None]
                device.send(Job(model, Infer(model.id, calls, groups, tokens), requests, expected))
            case Generation():
                turns = [sequence_of(request).turn() for request in requests]
                device.send(Job(model, Step(model.id, turns), requests))
            case task:
                device.send(Job(model, task, requests))

    def _wake_within(self, seconds: float) -> None:
        when = self._loop.time() + seconds
        if self._alarm is None or when < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm, self._alarm_at = self._loop.call_later(seconds, self._wake), when

    def _wake(self) -> None:
        self._alarm = None
        for device in self.devices:
            if device.jobs:
                device.enforce_timeouts()
                ahead = device.jobs[-1]
                may_move = ahead.requests and not isinstance(ahead.task, Step)
                if len(device.jobs) > 1 and may_move and not _is_short(device.jobs[0]):
                    self._requeue(ahead.model, device.recall(ahead))
        self._dispatch()

    def _requeue(self, model: PooledModel, requests: list[Request]) -> None:
        for request in reversed(requests):
            if not request.future.done():
                self.enqueue(model, request, in_front=True)
                if request.expired and not request.suspect:
                    self.expire(model, request)

    # Hearing from the devices.

    def device_ready(self) -> None:
        self.dispatch_soon()

    def job_done(self, device: PoolDevice, job: Job, value: Any) -> None:
        if isinstance(value, Inferred):
            self._deliver(job, value)
        elif isinstance(value, Description):
            job.model.load_seconds = _age_seconds(job)
            job.model.describe(value)
            device.evict()  # a new model's size was not known before
        elif isinstance(job.task, Load):
            device.residents.pop(job.model, None)
            self._load_failed(job.model, value)
        elif isinstance(value, Outdated):
            if job.model in device.residents:
                device.drop(job.model)
            self._requeue(job.model, job.requests)
        elif isinstance(value, EngineError):
            self._fail_all(job.model, job.requests, value)
        elif isinstance(job.task, Step):
            self._deliver_step(device, job, value)
        elif job.requests:
            _settle(job.requests[0], value)
        self._dispatch()

    def job_lost(self, job: Job, suspects: list[Request] | None, cause: EngineError) -> None:
        """`suspects` were running when the worker died. None: the job had not begun."""
        model = job.model
        if suspects is not None and isinstance(job.task, Load):
            if isinstance(cause, Refusal):
                self._load_failed(model, cause)
            elif not self._is_resident(model):
                self._accuse(model, list(model.queue), cause)
        elif suspects is not None:
            if isinstance(cause, Refusal) and len(suspects) == 1:
                self._fail_all(model, suspects, cause)
            else:
                self._accuse(model, suspects, cause)
        self._requeue(model, job.requests)
        self.dispatch_soon()

    def _accuse(self, model: PooledModel, suspects: list[Request], cause: EngineError) -> None:
        """Each gets one more try, alone, so that a second death is its own doing."""
        error = DeviceLost(f"{cause} while serving {model}, and so did the one before it")
        self._fail_all(model, [request for request in suspects if request.suspect], error)
        for request in suspects:
            request.suspect, request.kind = True, None

    def _load_failed(self, model: PooledModel, error: EngineError) -> None:
        if self._is_resident(model):
            model.can_spread = False
            if isinstance(error, InternalError):
                bugs.report(error, **model.labels)
            log.warning("no further device can load", extra={**model.labels, "reason": str(error)})
            return
        if model.files and not isinstance(
            error, InternalError
        ):  # it has served, so no caller erred
            model.fault = f"{model} can no longer be loaded: {error}; mend that, or load it anew"
            log.error("could not load", extra={**model.labels, "reason": str(error)})
            error = Unavailable(model.fault)
        self._fail_all(model, list(model.queue), error)

    def _is_resident(self, model: PooledModel) -> bool:
        return any(model in device.residents for device in self.devices)

    def _fail_all(
        self, model: PooledModel, requests: Iterable[Request], error: EngineError
    ) -> None:
        for request in requests:  # an error each, or they would share one growing traceback
            self.fail(model, request, type(error)(*error.args), "BACKEND")

    def _deliver(self, job: Job, answer: Inferred) -> None:
        model, requests, served, now = job.model, job.requests, 0, time.monotonic_ns()
        if not requests:  # recalled
            return
        groups = cast(Infer, job.task).groups
        if groups:
            for size, stop, ruling in zip(groups, accumulate(groups), answer.rulings, strict=False):
                if size > 1:
                    model.learn(requests[stop - 1].kind, ruling)
        latest = None
        for outcome in answer.outcomes:
            if isinstance(outcome, Execution):
                start, served = served, served + len(outcome.outputs)
                latest = outcome, requests[start:served]
                _reply(job, *latest, now)
            else:
                self.fail(model, requests[served], outcome, "BACKEND")
                served += 1
        if latest:
            model.batcher.learn(*latest, len(requests) if len(groups) > 1 else len(latest[1]))
        model.stats.last_inference = time.time_ns() // 1_000_000
        self._requeue(model, requests[served:])

    def _deliver_step(
        self, device: PoolDevice, job: Job, outcomes: list[Piece | EngineError | None]
    ) -> None:
        job.model.stats.add_step(len(outcomes), time.monotonic_ns() - job.started_ns)
        for request, outcome in zip(job.requests, outcomes, strict=True):
            if isinstance(outcome, EngineError):
                self.fail(job.model, request, outcome, "BACKEND")
            elif outcome and not request.future.done():
                request.suspect = False
                if sequence_of(request).add(outcome):
                    _settle(request, None)
            if request.future.done():
                device.caches.release(request)  # before the next step, which may reuse its slot
            else:
                self.enqueue(job.model, request)


def _reply(job: Job, run: Execution, requests: list[Request], now_ns: int) -> None:
    stats, samples = job.model.stats, 0
    for request in requests:
        samples += request.samples
    stats.batch_stats[samples].add(run)
    compile_seconds = run.compile_ns / 1e9
    run_seconds = (run.merge_ns + run.run_ns + run.split_ns) / 1e9
    for at, request in enumerate(requests):
        if not request.future.done():
            queue_ns = job.started_ns - request.arrived_ns
            times = queue_ns / 1e9, compile_seconds, run_seconds
            request.future.set_result(
                Reply(*times, run.outputs[at], run.cycles, run.seconds, samples)
            )
            stats.inference_count += request.samples
            if request.errand:
                continue
            stats.add(run)
            stats.success_ns += now_ns - request.arrived_ns
            stats.queue_ns += queue_ns


def _settle(request: Request, value: object) -> None:
    if not request.future.done():
        request.future.set_result(value)


def _age_seconds(job: Job) -> float:
    return (time.monotonic_ns() - job.started_ns) / 1e9


def _is_short(job: Job) -> bool:
    return job.expected_seconds < SHORT_JOB_SECONDS and _age_seconds(job) < 2 * SHORT_JOB_SECONDS
