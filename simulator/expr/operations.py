"""The operations of an expression: popops' set, and the few more that ONNX needs.

Each is either a numpy kernel, or spelled out in others. Cycle counts are per element, for float
and for half, from PopLibs' estimators; one that PopLibs does not list has its nearest relative's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simulator.expr import kernels
from simulator.expr.tree import Apply, Expr, Number
from simulator.ir.dtypes import FLOAT64, DType, is_float
from simulator.ir.errors import DeviceError


class Cycles(NamedTuple):
    single: float
    half: float


ARITHMETIC = Cycles(3 / 2, 3 / 4)
COMPARISON = Cycles(3 / 2, 4 / 4)
DIVISION = Cycles(10 / 2, 21 / 4)
EXPONENTIAL = Cycles(6 / 2, 4 / 4)
LOGARITHM = Cycles(12 / 2, 4 / 4)
SIGMOID = Cycles(12 / 2, 6 / 4)
ROOT = Cycles(10 / 2, 23 / 4)
INVERSE_ROOT = Cycles(8 / 2, 19 / 4)
ERF = Cycles(41, 13)
GELU = Cycles(22, 16)
POWER = Cycles(312, 325)
TRIGONOMETRY = Cycles(2304, 25)

# The kinds of operand that an operation takes, as numpy's letters.
FLOATS, INTEGERS, NUMBERS, BITS, BOOLS, ANY = "f", "iu", "fiu", "iub", "b", "fiubcO"

OPERATIONS: dict[str, "Operation"] = {}


@dataclass(frozen=True, eq=False)
class Operation:
    """Call it on trees or numbers to build a tree."""

    name: str
    arity: int
    takes: str
    cycles: Cycles
    kernel: Callable[..., object] | None = None  # takes the operands, then `out`
    spelling: Callable[..., Expr | None] | None = None  # takes their dtype, then the operands
    gives_bool: bool = False
    reduces_row: bool = False
    needs_row: bool = False  # it reads a whole row, and gives one
    in_place: bool = True  # the kernel's `out` may be an operand

    def __post_init__(self) -> None:
        OPERATIONS[self.name] = self

    def __call__(self, *operands: Expr | Number) -> Expr:
        if len(operands) != self.arity:
            raise DeviceError(f"{self.name} takes {self.arity} operands, got {len(operands)}")
        return Apply(self.name, *operands)


# erf(x) is within 1e-7 of tanh(x P(x²)) for this minimax fit of P, highest power first.
ERF_POLYNOMIAL = (
    1.58960019e-7,
    -5.9856874e-6,
    8.97125694e-5,
    -6.25719532e-4,
    -1.84383734e-4,
    0.102765481,
    1.12837971,
)


def _spell_erf(dtype: DType, x: Expr) -> Expr | None:
    if dtype == FLOAT64:
        return None
    squared = square(x)
    polynomial = squared * ERF_POLYNOMIAL[0] + ERF_POLYNOMIAL[1]
    for coefficient in ERF_POLYNOMIAL[2:]:
        polynomial = polynomial * squared + coefficient
    return tanh(polynomial * x)


def _spell_gelu(dtype: DType, x: Expr) -> Expr:
    scaled = x * math.sqrt(0.5)
    spelled = _spell_erf(dtype, scaled)
    return ((erf(scaled) if spelled is None else spelled) + 1) * 0.5 * x


def _spell_divide(dtype: DType, a: Expr, b: Expr) -> Expr | None:
    # Integers round toward zero, as in C; numpy's division rounds down.
    return None if is_float(dtype) else floor_divide(a - remainder(a, b), b)


def _test(name: str, arity: int, takes: str, kernel: Callable[..., object]) -> Operation:
    return Operation(name, arity, takes, COMPARISON, kernel, gives_bool=True)


def _row_total(kernel: Callable[..., object]) -> Operation:
    return Operation(
        kernel.__name__, 1, FLOATS, ARITHMETIC, kernel, reduces_row=True, in_place=False
    )


def _spelled(
    name: str, arity: int, takes: str, cycles: Cycles, how: Callable[..., Expr]
) -> Operation:
    return Operation(name, arity, takes, cycles, spelling=lambda _, *operands: how(*operands))


absolute = Operation("absolute", 1, NUMBERS, ARITHMETIC, np.absolute)
asin = Operation("asin", 1, FLOATS, TRIGONOMETRY, np.arcsin)
bitwise_not = Operation("bitwise_not", 1, BITS, ARITHMETIC, np.invert)
cbrt = Operation("cbrt", 1, FLOATS, POWER, np.cbrt)
ceil = Operation("ceil", 1, FLOATS, ARITHMETIC, np.ceil)
cos = Operation("cos", 1, FLOATS, TRIGONOMETRY, np.cos)
count_leading_zeros = Operation(
    "count_leading_zeros", 1, INTEGERS, ARITHMETIC, kernels.count_leading_zeros
)
erf = Operation("erf", 1, FLOATS, ERF, kernels.erf, _spell_erf)
exp = Operation("exp", 1, FLOATS, EXPONENTIAL, np.exp)
exp2 = Operation("exp2", 1, FLOATS, EXPONENTIAL, np.exp2)
expm1 = Operation("expm1", 1, FLOATS, EXPONENTIAL, np.expm1)
floor = Operation("floor", 1, FLOATS, ARITHMETIC, np.floor)
gelu_erf = Operation("gelu_erf", 1, FLOATS, GELU, spelling=_spell_gelu)
inverse = _spelled("inverse", 1, FLOATS, DIVISION, lambda x: 1 / x)
is_finite = _test("is_finite", 1, FLOATS, np.isfinite)
is_inf = _test("is_inf", 1, FLOATS, np.isinf)
is_nan = _test("is_nan", 1, FLOATS, np.isnan)
log = Operation("log", 1, FLOATS, LOGARITHM, np.log)
log1p = Operation("log1p", 1, FLOATS, LOGARITHM, np.log1p)
logical_not = _test("logical_not", 1, BOOLS, np.logical_not)
nearby_int = Operation("nearby_int", 1, FLOATS, ARITHMETIC, np.rint)
negate = Operation("negate", 1, NUMBERS, ARITHMETIC, np.negative)
popcount = Operation("popcount", 1, INTEGERS, ARITHMETIC, kernels.popcount)
relu = _spelled("relu", 1, NUMBERS, ARITHMETIC, lambda x: maximum(x, 0))
round = Operation("round", 1, FLOATS, ARITHMETIC, kernels.round_half_away)
rsqrt = _spelled("rsqrt", 1, FLOATS, INVERSE_ROOT, lambda x: 1 / sqrt(x))
sigmoid = _spelled("sigmoid", 1, FLOATS, SIGMOID, lambda x: 1 / (exp(-x) + 1))
signum = Operation("signum", 1, NUMBERS, COMPARISON, np.sign)
sin = Operation("sin", 1, FLOATS, TRIGONOMETRY, np.sin)
sqrt: Operation = Operation("sqrt", 1, FLOATS, ROOT, np.sqrt)
square = Operation("square", 1, NUMBERS, ARITHMETIC, np.square)
tan = Operation("tan", 1, FLOATS, TRIGONOMETRY, np.tan)
tanh = Operation("tanh", 1, FLOATS, LOGARITHM, np.tanh)
trunc = Operation("trunc", 1, FLOATS, ARITHMETIC, np.trunc)

add = Operation("add", 2, NUMBERS, ARITHMETIC, np.add)
atan2 = Operation("atan2", 2, FLOATS, TRIGONOMETRY, np.arctan2)
bitwise_and = Operation("bitwise_and", 2, BITS, ARITHMETIC, np.bitwise_and)
bitwise_or = Operation("bitwise_or", 2, BITS, ARITHMETIC, np.bitwise_or)
bitwise_xnor = _spelled("bitwise_xnor", 2, BITS, ARITHMETIC, lambda a, b: ~(a ^ b))
bitwise_xor = Operation("bitwise_xor", 2, BITS, ARITHMETIC, np.bitwise_xor)
divide = Operation("divide", 2, NUMBERS, DIVISION, np.divide, _spell_divide)
equal = _test("equal", 2, ANY, np.equal)
greater_than = _test("greater_than", 2, NUMBERS, np.greater)
greater_than_equal = _test("greater_than_equal", 2, NUMBERS, np.greater_equal)
inv_std_dev_to_variance = _spelled(
    "inv_std_dev_to_variance", 2, FLOATS, DIVISION, lambda x, epsilon: 1 / square(x) - epsilon
)
less_than = _test("less_than", 2, NUMBERS, np.less)
less_than_equal = _test("less_than_equal", 2, NUMBERS, np.less_equal)
logical_and = _test("logical_and", 2, BOOLS, np.logical_and)
logical_or = _test("logical_or", 2, BOOLS, np.logical_or)
maximum: Operation = Operation("maximum", 2, NUMBERS + BOOLS, COMPARISON, np.maximum)
minimum = Operation("minimum", 2, NUMBERS + BOOLS, COMPARISON, np.minimum)
multiply = Operation("multiply", 2, NUMBERS, ARITHMETIC, np.multiply)
not_equal = _test("not_equal", 2, ANY, np.not_equal)
power = Operation("power", 2, NUMBERS, POWER, kernels.power)
remainder = Operation("remainder", 2, NUMBERS, DIVISION, np.fmod)
shift_left = Operation("shift_left", 2, INTEGERS, ARITHMETIC, np.left_shift)
shift_right = Operation("shift_right", 2, INTEGERS, ARITHMETIC, kernels.shift_right_logical)
shift_right_sign_extend = Operation(
    "shift_right_sign_extend", 2, INTEGERS, ARITHMETIC, kernels.shift_right_sign_extend
)
subtract = Operation("subtract", 2, NUMBERS, ARITHMETIC, np.subtract)
variance_to_inv_std_dev = _spelled(
    "variance_to_inv_std_dev", 2, FLOATS, INVERSE_ROOT, lambda x, epsilon: 1 / sqrt(x + epsilon)
)

clamp = _spelled(
    "clamp", 3, NUMBERS, COMPARISON, lambda x, low, high: minimum(maximum(x, low), high)
)
# The condition comes last.
select = Operation("select", 3, ANY, ARITHMETIC, kernels.select, in_place=False)

# ONNX has these and popops does not. They are not exported.
acos = Operation("acos", 1, FLOATS, TRIGONOMETRY, np.arccos)
acosh = Operation("acosh", 1, FLOATS, POWER, np.arccosh)
asinh = Operation("asinh", 1, FLOATS, POWER, np.arcsinh)
atan = Operation("atan", 1, FLOATS, TRIGONOMETRY, np.arctan)
atanh = Operation("atanh", 1, FLOATS, POWER, np.arctanh)
cosh = Operation("cosh", 1, FLOATS, POWER, np.cosh)
sinh = Operation("sinh", 1, FLOATS, POWER, np.sinh)
fmax = Operation("fmax", 2, FLOATS, COMPARISON, np.fmax)  # NaN is not passed on
floor_divide = Operation("floor_divide", 2, NUMBERS, DIVISION, np.floor_divide)
floor_remainder = Operation("floor_remainder", 2, NUMBERS, DIVISION, np.remainder)

# Only a plan has these, which lets one codelet hold a whole softmax or normalisation.
row_max = Operation("row_max", 1, NUMBERS, COMPARISON, kernels.row_max, reduces_row=True)
row_mean = _row_total(kernels.row_mean)
row_sum = _row_total(kernels.row_sum)
row_mean_of_squares = _row_total(kernels.row_mean_of_squares)
row_sum_of_squares = _row_total(kernels.row_sum_of_squares)
# The second operand stands for the results of a row that has no softmax, which are NaN otherwise.
row_softmax = Operation(
    "row_softmax", 2, FLOATS, EXPONENTIAL, kernels.row_softmax, needs_row=True, in_place=False
)
half_scale = Operation("half_scale", 1, FLOATS, ARITHMETIC, kernels.half_scale)
