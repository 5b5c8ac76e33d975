"""Constants, each held once however many programs use it.

A small constant is identified by its contents. A large one is either a weight, identified by
itself, or a recipe: a primitive and the constants it is applied to. A recipe is not carried out
until someone wants the array, and asking for the same recipe again gives the same constant. So
every shape of a model shares its folded, merged and re-laid weights, and no weight is hashed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np

from simulator.ir.dtypes import Array
from simulator.ir.program import TensorType, Value

if TYPE_CHECKING:
    from simulator.ir.primitive import Primitive

SMALL_BYTES = 16 << 10

Measure = TypeVar("Measure")

_interned: WeakValueDictionary[Hashable, Constant] = WeakValueDictionary()


class Recipe(NamedTuple):
    primitive: Primitive
    sources: tuple[Constant, ...]
    output: int


class Constant:
    __slots__ = ("__weakref__", "_array", "_measures", "page_out", "peak_bytes", "recipe", "type")

    def __init__(self, type: TensorType, array: Array | None, recipe: Recipe | None) -> None:
        self.type = type
        self.recipe = recipe
        self._array = array
        self._measures: dict[Hashable, Any] = {}
        # A weight that is mapped from a file can give its pages back once it has been copied.
        self.page_out: Callable[[], None] | None = None
        # The largest array that carrying out the recipe would make.
        self.peak_bytes: int = (
            max([type.nbytes, *(source.peak_bytes for source in recipe.sources)]) if recipe else 0
        )

    @classmethod
    def of(cls, array: Array) -> Constant:
        """Hold `array`, which nobody may change afterwards."""
        type = TensorType(array.shape, array.dtype)
        if array.nbytes > SMALL_BYTES or array.dtype.hasobject:
            return cls(type, array, None)
        contents = array.tobytes()
        found = _interned.get((type, contents))
        if found is None:
            frozen = np.frombuffer(contents, array.dtype).reshape(array.shape)
            found = _interned[type, contents] = cls(type, frozen, None)
        return found

    @property
    def array(self) -> Array:
        """The values, kept from now on. The steps on the way to them are not kept."""
        if self._array is None:
            self._array = self.evaluate()
        return self._array

    @property
    def storage(self) -> Constant:
        """The constant whose bytes this one shares, as a tied weight's transpose does."""
        constant = self
        while (recipe := constant.recipe) and recipe.primitive.keeps_every_element:
            constant = recipe.sources[0]
        return constant

    def evaluate(self) -> Array:
        """The values, without keeping them."""
        return self._array if self._array is not None else _carry_out(self)

    def measure(self, function: Callable[..., Measure], *arguments: Hashable) -> Measure:
        """`function(values, *arguments)`, kept so that a new shape need not read a weight again."""
        key = (function, arguments)
        if key not in self._measures:
            self._measures[key] = function(self.evaluate(), *arguments)
        return cast(Measure, self._measures[key])


def derive(
    primitive: Primitive, sources: Sequence[Constant], types: Sequence[TensorType] | None = None
) -> list[Constant]:
    """The results of a primitive on constants: at once if all is small, else as recipes."""
    if types is None:
        types = primitive.infer([Value.of(source) for source in sources])
    small = all(type.nbytes <= SMALL_BYTES for type in types)
    if small and all(source.recipe is None for source in sources):
        with np.errstate(all="ignore"):
            results = primitive.compute([source.array for source in sources])
        return [Constant.of(np.asarray(result)) for result in results]
    recipes = [Recipe(primitive, tuple(sources), output) for output in range(len(types))]
    return [
        _interned.setdefault(recipe, Constant(type, None, recipe))
        for type, recipe in zip(types, recipes, strict=True)
    ]


def _carry_out(wanted: Constant) -> Array:
    made: dict[Constant, Array] = {}
    pending = [wanted]
    while pending:  # a stack, because a chain of recipes can be as long as the model
        constant = pending.pop()
        if constant._array is not None:
            made[constant] = constant._array
        elif constant.recipe and constant not in made:
            primitive, sources, output = constant.recipe
            if missing := [source for source in sources if source not in made]:
                pending += [constant, *missing]
                continue
            with np.errstate(all="ignore"):
                results = primitive.compute([made[source] for source in sources])
            made[constant] = np.asarray(results[output])
    for source in made:
        if source.page_out:
            source.page_out()
    return made[wanted]
