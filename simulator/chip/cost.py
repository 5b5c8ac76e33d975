"""The price of a step, and the constants that every kind of step shares.

The chip is bulk-synchronous: all tiles sync, exchange, and compute, and each phase lasts as long
as its slowest tile. docs/simulator.md says which constants are published and which are fitted.
"""

from collections.abc import Sequence
from typing import NamedTuple

SYNC_CYCLES = 150
EXCHANGE_START_CYCLES = 450  # before the first byte of an exchange arrives
EXCHANGE_BYTES_PER_CYCLE = 4  # into one tile
LAUNCH_CYCLES = 200  # for a tile to start its workers on a vertex, and to collect them
LOCAL_BYTES_PER_CYCLE = 8  # that a tile can copy or add up in its own memory


class Cost(NamedTuple):
    """Cycles of the slowest tile, and the bytes that each of `tiles` needs meanwhile."""

    sync: int = 0
    exchange: int = 0
    compute: int = 0
    exchange_bytes: int = 0  # operands received from other tiles
    temporary_bytes: int = 0
    tiles: int = 0
    rival_bytes: int = 0  # the most that a plan needs which is nearly as fast. 0 without a plan.

    @property
    def cycles(self) -> int:
        return self.sync + self.exchange + self.compute

    @property
    def working_bytes(self) -> int:
        return self.exchange_bytes + self.temporary_bytes

    @property
    def cautious_bytes(self) -> int:
        return max(self.working_bytes, self.rival_bytes)

    def repeated(self, times: int) -> "Cost":
        return self._replace(
            sync=self.sync * times, exchange=self.exchange * times, compute=self.compute * times
        )


FREE = Cost()


def in_turn(costs: Sequence[Cost]) -> Cost:
    """Phases that run one after another add their cycles, and reuse each other's memory."""
    if len(costs) < 2:
        return costs[0] if costs else FREE
    hungriest = max(costs, key=lambda cost: cost.working_bytes)
    return hungriest._replace(
        sync=sum(cost.sync for cost in costs),
        exchange=sum(cost.exchange for cost in costs),
        compute=sum(cost.compute for cost in costs),
        rival_bytes=max(cost.rival_bytes for cost in costs),
    )
