"""The one kind of bounded cache that an object keeps. A pure function has `lru_cache`."""

from collections.abc import Callable, Hashable
from random import Random
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Cache(Generic[Item]):
    """Makes room by dropping items at random.

    Dropping the least recently used would miss every time on a cycle one item too long.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._items: dict[Hashable, Item] = {}
        self._sizes: list[tuple[Hashable, int]] = []
        self._chance = Random(0)
        self.find = self._items.get

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Hashable, make: Callable[[], Item]) -> Item:
        item = self._items.get(key)
        return self.put(key, make()) if item is None else item

    def put(self, key: Hashable, item: Item, size: int = 1) -> Item:
        """`size` is in the unit of the capacity. The newest item stays, however large."""
        if key not in self._items:
            self._room -= size
            while self._room < 0 and self._sizes:
                self._drop(self._chance.randrange(len(self._sizes)))
            self._sizes.append((key, size))
        self._items[key] = item
        return item

    def _drop(self, at: int) -> None:
        self._sizes[at], self._sizes[-1] = self._sizes[-1], self._sizes[at]
        key, size = self._sizes.pop()
        del self._items[key]
        self._room += size
