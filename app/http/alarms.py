"""Timeouts that every request sets and almost none needs, without a timer for each."""

import asyncio
import time
from collections.abc import Callable

Alarm = Callable[[], object]


class Alarms:
    """All have the same delay, so they fall due in the order in which they were set."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._due: dict[Alarm, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def set(self, alarm: Alarm) -> None:
        """One that is set already keeps its time."""
        self._due.setdefault(alarm, time.monotonic() + self.seconds)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self.seconds, self._ring)

    def cancel(self, alarm: Alarm) -> bool:
        """False if it has rung."""
        return self._due.pop(alarm, None) is not None

    def _ring(self) -> None:
        self._timer, now = None, time.monotonic()
        for alarm, due in list(self._due.items()):
            if due > now:
                self._timer = asyncio.get_running_loop().call_later(due - now, self._ring)
                return
            del self._due[alarm]
            alarm()
