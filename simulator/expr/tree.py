"""Expression trees. Equal trees are one object, so comparing and hashing them is immediate."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self, TypeAlias, cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike

from simulator.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, DType, is_float, is_integer
from simulator.ir.errors import DeviceError

Number: TypeAlias = bool | int | float | np.generic

_interned: WeakValueDictionary[tuple[type, Hashable], Expr] = WeakValueDictionary()


def _operator(name: str, *, reflected: bool = False) -> Callable[[Expr, Expr | Number], Expr]:
    def method(self: Expr, other: Expr | Number) -> Expr:
        return Apply(name, other, self) if reflected else Apply(name, self, other)

    return method


class Expr:
    """Python's operators build larger trees, but `==` compares two; use `equal` for the test."""

    operands: tuple[Expr, ...] = ()
    __array_ufunc__ = None  # so that `np.float32(2) * tree` comes to __rmul__

    @classmethod
    def _intern(cls, key: Hashable, **fields: object) -> Self:
        found = _interned.get((cls, key))
        if found is None:
            found = object.__new__(cls)
            vars(found).update(fields)
            found = _interned.setdefault((cls, key), found)
        return cast(Self, found)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lshift__, __rlshift__ = _operator("shift_left"), _operator("shift_left", reflected=True)
    __rshift__, __rrshift__ = _operator("shift_right"), _operator("shift_right", reflected=True)
    __lt__, __le__ = _operator("less_than"), _operator("less_than_equal")
    __gt__, __ge__ = _operator("greater_than"), _operator("greater_than_equal")

    def __neg__(self) -> Expr:
        return Apply("negate", self)

    def __abs__(self) -> Expr:
        return Apply("absolute", self)

    def __invert__(self) -> Expr:
        return Apply("bitwise_not", self)

    def __bool__(self) -> bool:
        raise DeviceError("an expression has no truth value; use select, & or |")


class Placeholder(Expr):
    """An input of the codelet, counted from 1."""

    index: int

    def __new__(cls, index: int) -> Self:
        if index < 1:
            raise DeviceError(f"placeholders count from 1, got {index}")
        return cls._intern(index, index=index)


class Const(Expr):
    """A number, which takes its sibling's type. A Python float is a float32; integers have no
    width of their own."""

    value: bool | int | float
    dtype: DType  # its type where it has no sibling

    def __new__(cls, value: Number) -> Self:
        dtype = np.asarray(value).dtype
        if dtype == BOOL:
            return cls._of(bool(value), BOOL)
        if isinstance(value, int) or is_integer(dtype):
            return cls._of(int(cast(int, value)), INT64)
        if not is_float(dtype):
            raise DeviceError(f"a constant is a bool, an integer or a float, got {value!r}")
        if not (isinstance(value, np.generic) and dtype in (FLOAT16, FLOAT64)):
            dtype = FLOAT32
        return cls._of(_rounded(value, dtype), dtype)

    @classmethod
    def _of(cls, value: bool | int | float, dtype: DType) -> Self:
        if value != value:
            value = float("nan")  # one NaN, whatever its sign and payload
        return cls._intern((repr(value), dtype), value=value, dtype=dtype)

    def print_value(self) -> str:
        """Text that reads back as exactly this value, in its own type."""
        if not isinstance(self.value, float):
            return str(int(self.value))
        return repr(self.value) if self.dtype == FLOAT64 else f"{self.value:.9g}"


class ConstHalf(Const):
    """A number rounded to half precision."""

    def __new__(cls, value: Number) -> Self:
        return cls._of(_rounded(value, FLOAT16), FLOAT16)


class Cast(Expr):
    dtype: DType

    def __new__(cls, operand: Expr | Number, dtype: DTypeLike) -> Self:
        operand, dtype = as_expr(operand), np.dtype(dtype)
        return cls._intern((operand, dtype), operands=(operand,), dtype=dtype)


class Apply(Expr):
    """One of `operations`, by name."""

    operation: str

    def __new__(cls, operation: str, *operands: Expr | Number) -> Self:
        trees = tuple([as_expr(operand) for operand in operands])
        return cls._intern((operation, trees), operation=operation, operands=trees)


def as_expr(operand: Expr | Number) -> Expr:
    """A bare Python float keeps all its digits, in case its sibling is a float64."""
    if isinstance(operand, Expr):
        return operand
    if type(operand) is float and abs(operand - _rounded(operand, FLOAT32)) > 0:
        return Const(np.float64(operand))
    return Const(operand)


def _rounded(value: Any, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(dtype.type(value))


def postorder(roots: Iterable[Expr]) -> list[Expr]:
    """Every distinct subtree once, operands first. No recursion: fused chains can be deep."""
    done: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        tree = pending[-1]
        if waiting := [operand for operand in tree.operands if operand not in done]:
            pending += waiting[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def rebuild(
    roots: Sequence[Expr], replace: Callable[[Expr, Sequence[Expr]], Expr | None]
) -> tuple[Expr, ...]:
    """Copy trees from the leaves up. `replace` sees each subtree, and its operands' copies."""
    copies: dict[Expr, Expr] = {}
    for tree in postorder(roots):
        operands = [copies[operand] for operand in tree.operands]
        if (replaced := replace(tree, operands)) is not None:
            copies[tree] = replaced
        elif isinstance(tree, Apply):
            copies[tree] = Apply(tree.operation, *operands)
        elif isinstance(tree, Cast):
            copies[tree] = Cast(operands[0], tree.dtype)
        else:
            copies[tree] = tree
    return tuple([copies[root] for root in roots])


def substitute(roots: Sequence[Expr], arguments: Sequence[Expr]) -> tuple[Expr, ...]:
    """Put `arguments` in the place of the placeholders."""
    return rebuild(
        roots, lambda tree, _: arguments[tree.index - 1] if isinstance(tree, Placeholder) else None
    )
