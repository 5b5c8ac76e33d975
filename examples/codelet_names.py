"""Expressions share a codelet only if they compute the same thing on the same kind of inputs."""

import numpy as np

from simulator import expr

_1, _2, _3 = map(expr.Placeholder, (1, 2, 3))
inputs = [np.zeros(count, np.float16) for count in (0, 1, 2)]


def same_name(one, other):
    return expr.codelet_name(one, inputs) == expr.codelet_name(other, inputs)


print("the same tree:", same_name((_1 + _2) * _3, (_1 + _2) * _3))
print("other operands:", same_name((_1 + _2) * _3, (_1 + _1) * _1))
print("float and half:", same_name(expr.Const(4.0), expr.ConstHalf(4.0)))
print("reads back:", np.float32(float(expr.Const(1e-8).print_value())) == np.float32(1e-8))
