"""Canonical names. Two expressions share one only if they compute the same thing.

A name lists the input types, then each distinct operation once, then the results:

    (_1 + _2) * (_1 + _2) + 1   on two halves is
    float16,float16|t0=add(_1,_2);t1=multiply(t0,t0);t2=add(t1,1)|t2
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from simulator.expr.tree import Apply, Cast, Const, Expr, Placeholder, postorder
from simulator.expr.types import Trees, placeholder_type
from simulator.ir.dtypes import Array, DType


def codelet_name(tree: Expr | Sequence[Expr], inputs: Sequence[Array]) -> str:
    """The name that the codelet for one tree, or several, is cached under for these inputs."""
    roots = (tree,) if isinstance(tree, Expr) else tuple(tree)
    return name_of(roots, tuple(np.asarray(array).dtype for array in inputs))


@lru_cache(maxsize=4096)
def name_of(roots: Trees, inputs: tuple[DType, ...]) -> str:
    terms: dict[Expr, str] = {}
    steps: list[str] = []
    for tree in postorder(roots):
        if isinstance(tree, Placeholder):
            placeholder_type(tree, inputs)
            terms[tree] = f"_{tree.index}"
        elif isinstance(tree, Const):
            suffix = "" if tree.dtype.kind == "i" else f":{tree.dtype}"
            terms[tree] = tree.print_value() + suffix
        elif isinstance(tree, Apply | Cast):
            head = tree.operation if isinstance(tree, Apply) else tree.dtype.name
            terms[tree] = f"t{len(steps)}"
            steps.append(f"{terms[tree]}={head}({','.join(terms[o] for o in tree.operands)})")
    results = ",".join(terms[root] for root in roots)
    return f"{','.join(map(str, inputs))}|{';'.join(steps)}|{results}"
