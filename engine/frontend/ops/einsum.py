"""Einstein summation, as a chain of matrix products."""

import re
from math import prod
from typing import NamedTuple

from engine.frontend.registry import operator
from engine.frontend.tensor import Tensor, iota
from simulator.ir.errors import DeviceError
from simulator.primitives.map import broadcast_shape

ELLIPSIS_LABELS = "".join(map(chr, range(0x100, 0x140)))  # for the axes that "..." stands for
TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    tensor: Tensor
    labels: str

    def extent(self, label: str) -> int:
        return self.tensor.shape[self.labels.index(label)]

    def grouped(self, *groups: str) -> Tensor:
        """With one axis for each group of labels."""
        ordered = self.tensor.transpose(map(self.labels.index, "".join(groups)))
        return ordered.reshape(prod(map(self.extent, group)) for group in groups)

    def summed_to(self, kept: str) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        if not axes:
            return self
        return _Term(self.tensor.reduce("sum", axes, keepdims=False), _among(self.labels, kept))


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise DeviceError(f"{equation!r} has {len(texts)} terms for {len(operands)} inputs")
    given = [_labels(text, x.ndim) for text, x in zip(texts, operands, strict=True)]
    used = "".join(given)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = right.replace("...", _among(ELLIPSIS_LABELS, used))
    if len(set(wanted)) != len(wanted) or not set(wanted) <= set(used):
        raise DeviceError(f"the output of {equation!r} must name axes of the inputs, each once")

    result, *rest = map(_diagonal, map(_Term, operands, given))
    while rest:
        other = rest.pop(0)
        result = _contract(result, other, wanted + "".join(term.labels for term in rest))
    return result.summed_to(wanted).grouped(*wanted).astype(operands[0].dtype)


def _labels(text: str, rank: int) -> str:
    if match := TERM.fullmatch(text):
        before, ellipsis, after = match.groups()
        spare = rank - len(before + after)
        if spare == 0 or (ellipsis and spare > 0):
            return before + ELLIPSIS_LABELS[len(ELLIPSIS_LABELS) - spare :] + after
    raise DeviceError(f"{text!r} does not describe a tensor of rank {rank}")


def _among(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _diagonal(term: _Term) -> _Term:
    """The same term with each label once."""
    x, labels = term
    for first, label in enumerate(labels):
        if (second := labels.rindex(label)) != first:
            n, others = x.shape[first], [a for a in range(x.ndim) if a not in (first, second)]
            square = x.transpose([*others, first, second])
            flat = square.reshape([*square.shape[:-2], n * n])
            remaining = "".join(labels[axis] for axis in others) + label
            return _diagonal(_Term(flat.take(iota(x.trace, n) * (n + 1), -1), remaining))
    return term


def _contract(a: _Term, b: _Term, kept: str) -> _Term:
    a, b = a.summed_to(kept + b.labels), b.summed_to(kept + a.labels)
    shared = _among(a.labels, b.labels)
    batch = _among(shared, kept)
    depth = "".join(label for label in shared if label not in kept)
    rows, columns = ("".join(c for c in term.labels if c not in shared) for term in (a, b))
    extents = {c: broadcast_shape((a.extent(c),), (b.extent(c),))[0] for c in depth}
    a, b = (
        _Term(x.broadcast_to(extents.get(c, n) for c, n in zip(own, x.shape, strict=True)), own)
        for x, own in (a, b)
    )
    left, right = a.grouped(*batch, rows, depth), b.grouped(*batch, depth, columns)
    product = (left @ right).astype(left.dtype) if depth else left * right
    shape = (*product.shape[:-2], *map(a.extent, rows), *map(b.extent, columns))
    return _Term(product.reshape(shape), batch + rows + columns)
