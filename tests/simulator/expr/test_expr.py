import itertools
import math
import random

import numpy as np
import pytest

from simulator import expr
from simulator.expr import Cast, Const, ConstHalf, Placeholder
from simulator.expr.codelet import find_codelet
from simulator.ir.errors import DeviceError
from simulator.primitives.map import Map

_1, _2, _3, _4, _5, _6 = map(Placeholder, range(1, 7))
FLOAT = np.finfo(np.float32)
INPUTS = [np.zeros(size, dtype) for dtype in (np.float16, np.float32) for size in range(3)]


def evaluate(tree, *inputs):
    with np.errstate(all="ignore"):
        [result] = Map((tree,)).compute([np.asarray(array) for array in inputs])
    return result


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [  # PopLibs' codelet naming cases
        ((_1 + _2) * _3, (_1 + _1) * _1, False),
        ((_1 + _2) * _3, (_4 + _5) * _6, False),
        ((_1 + _2) * _3, (_3 + _2) * _1, False),
        ((_1 + _2) * _3, (_1 + _2) * _3, True),
        (expr.select(_1, _2, _3), expr.clamp(_1, _2, _3), False),
        (expr.asin(_1 + _2), _1 + _2, False),
        (_1 + _2, _2 + _1, False),
        ((_1 + _1) - _1, _1 - (_1 + _1), False),
        (ConstHalf(4), ConstHalf(4), True),
        (Const(4.0), ConstHalf(4), False),
        (Const(np.int32(1)), Const(np.int16(1)), True),
        (_1 + Cast(_4, "float16"), _2 + Cast(_5, "float16"), False),
        ((_1 + Const(FLOAT.max)) * _3, (_1 + _1) * _1, False),
    ],
)
def test_reference_names(one, other, same):
    assert (expr.codelet_name(one, INPUTS) == expr.codelet_name(other, INPUTS)) is same


@pytest.mark.parametrize("value", [1.0, 1e-8, FLOAT.min, FLOAT.tiny, FLOAT.max, 1e10, -0.0, np.inf])
def test_a_float_reads_back_exactly(value):
    read = np.float32(float(Const(value).print_value()))
    assert read.tobytes() == np.float32(value).tobytes()


def test_a_name_means_one_computation():
    constants = [0.0, -0.0, 1.0, 1, 0.1, np.inf, -np.inf, np.nan, np.nextafter(np.float32(1), 2)]
    leaves = [_1, _2, ConstHalf(0.1), Const(np.float64(0.1)), *map(Const, constants)]
    rng = random.Random(0)

    def grow(depth):
        if depth == 0:
            return rng.choice([_1, _2])
        if rng.random() < 0.2:
            return rng.choice([expr.negate, expr.absolute, expr.inverse])(grow(depth - 1))
        operands = [grow(depth - 1), rng.choice([*leaves, grow(depth - 1)])]
        rng.shuffle(operands)
        return rng.choice([expr.add, expr.subtract, expr.multiply, expr.divide])(*operands)

    trees = {grow(rng.randint(1, 3)) for _ in range(3000)}
    typings = [[np.zeros(2, dtype)] * 2 for dtype in (np.float16, np.float32, np.float64)]
    names = {expr.codelet_name(tree, inputs) for tree in trees for inputs in typings}
    assert len(trees) > 1500
    assert len(names) == len(trees) * len(typings)


def test_the_cache_tells_special_constants_apart():
    x = np.ones(1, np.float32)
    for constant in (0.0, -0.0, np.inf, -np.inf):
        assert evaluate(_1 * Const(constant), x).tobytes() == np.float32(constant).tobytes()
    assert np.isnan(evaluate(_1 * Const(np.nan), x))
    assert Const(np.nan) == Const(-np.nan)


def test_equal_names_share_a_codelet():
    types = (np.dtype(np.int32),)
    one, other = _1 + Const(np.int32(1)), _1 + Const(np.int16(1))
    assert find_codelet((one,), types) is find_codelet((other,), types)


def test_a_deep_shared_chain_stays_linear():
    tree = _1
    for _ in range(3000):
        tree = (tree + tree) * 0.5
    assert len(expr.codelet_name(tree, [np.zeros(1)])) < 3000 * 70
    assert evaluate(tree, np.float32(3)) == 3


@pytest.mark.parametrize("dtype", [np.int8, np.uint64, np.float16, np.float64])
def test_an_integer_constant_takes_its_siblings_type(dtype):
    result = evaluate(_1 * Const(3), np.array([2], dtype))
    assert (result.dtype, result.item()) == (dtype, 6)


def test_a_bare_float_keeps_its_digits_beside_a_double():
    assert evaluate(_1 * 0.1, np.float64(1)) == 0.1


FLOAT_CASES = {
    "absolute": abs,
    "asin": math.asin,
    "cbrt": math.cbrt,
    "ceil": math.ceil,
    "cos": math.cos,
    "erf": math.erf,
    "exp": math.exp,
    "exp2": math.exp2,
    "expm1": math.expm1,
    "floor": math.floor,
    "gelu_erf": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "inverse": lambda x: 1 / x,
    "log": math.log,
    "log1p": math.log1p,
    "nearby_int": round,
    "negate": lambda x: -x,
    "relu": lambda x: max(x, 0),
    "round": lambda x: math.floor(x + 0.5),
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "signum": lambda x: 1,
    "sin": math.sin,
    "sqrt": math.sqrt,
    "square": lambda x: x * x,
    "tan": math.tan,
    "tanh": math.tanh,
    "trunc": math.trunc,
}


@pytest.mark.parametrize("name", FLOAT_CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 2e-3), ("f4", 2e-5), ("f8", 1e-13)])
def test_unary_floats(name, dtype, tolerance):
    x = np.array([0.125, 0.5, 0.875], dtype)
    expected = [FLOAT_CASES[name](float(value)) for value in x]
    np.testing.assert_allclose(evaluate(getattr(expr, name)(_1), x), expected, rtol=tolerance)


def test_erf_holds_in_the_tails():
    x = np.array([-np.inf, -1e30, -50, -4.5, -2, 0, 3, 7, 1e10, np.inf, np.nan], np.float32)
    np.testing.assert_allclose(evaluate(expr.erf(_1), x), list(map(math.erf, x)), atol=4e-6)


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        (_1 / _2, [-3, 3]),
        (_1 % _2, [-1, 0]),
        (_1**_2, [49, 36]),
        (_1 << _2, [-28, 24]),
        (_1 >> _2, [62, 1]),
        (expr.shift_right_sign_extend(_1, _2), [-2, 1]),
        (expr.popcount(_1), [6, 2]),
        (expr.count_leading_zeros(_1), [0, 5]),
        (expr.bitwise_xnor(_1, _2), [4, -5]),
        ((_1 & _2) | (~_1 ^ _2), [4, -5]),
        (expr.clamp(_1, -3, 3), [-3, 3]),
        (expr.select(_1, _2, _1 > _2), [2, 6]),
        (expr.logical_or(expr.equal(_1, 6), expr.logical_not(_2 >= 2)), [False, True]),
    ],
)
def test_integers(tree, expected):
    assert evaluate(tree, np.int8([-7, 6]), np.int8([2, 2])).tolist() == expected


def test_variance_conversions_undo_each_other():
    there = expr.variance_to_inv_std_dev(_1, 1.0)
    assert evaluate(there, np.float32(3)) == 0.5
    assert evaluate(expr.inv_std_dev_to_variance(there, 1.0), np.float32(3)) == 3


def test_classification():
    x = np.float32([1, np.inf, np.nan])
    tests = (expr.is_finite, expr.is_inf, expr.is_nan)
    assert [evaluate(test(_1), x).tolist() for test in tests] == np.eye(3, dtype=bool).tolist()


def test_operands_broadcast_in_any_layout():
    shapes = [(), (70,), (300, 1), (3, 1, 70), (3, 300, 70)]
    for left, right in itertools.product(shapes, repeat=2):
        a = np.asfortranarray(np.random.default_rng(0).random(left)).reshape(left)
        b = np.random.default_rng(1).random(right)
        np.testing.assert_array_equal(evaluate(_1 * _2 - _1, a, b), a * b - a)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (_1 + _3, "placeholder 3 is used with 2 inputs"),
        (_1 + _2, "one type, got float32 and int8"),
        (expr.select(_1, _1, _1), "must be bool, got float32"),
        (expr.exp(_2), "exp does not take int8"),
        (_2 + 300, "300 does not fit its sibling's int8"),
    ],
)
def test_ill_typed_trees_are_refused(tree, message):
    with pytest.raises(DeviceError, match=message):
        evaluate(tree, np.float32([1]), np.int8([1]))
