"""A bounded cache."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")


@dataclass
class Counters:
    compiles: int = 0
    cache_hits: int = 0


class Cache(Generic[Item]):
    """Keeps the items that were used last."""

    def __init__(self, capacity: int, counters: Counters) -> None:
        self.capacity = capacity
        self.counters = counters
        self._items: OrderedDict[Hashable, Item] = OrderedDict()

    def find(self, key: Hashable) -> Item | None:
        if (item := self._items.get(key)) is not None:
            self.counters.cache_hits += 1
            self._items.move_to_end(key)
        return item

    def get(self, key: Hashable, make: Callable[[], Item]) -> Item:
        if (item := self.find(key)) is not None:
            return item
        item = self._items[key] = make()
        self.counters.compiles += 1
        if len(self._items) > self.capacity:
            self._items.popitem(last=False)
        return item
