"""Arm NN's Add-Mul-Add cases: s = a + b, y = s * m + c. The figures are from its test suite."""

from typing import NamedTuple

import numpy as np

from tests.support.models import parse

SHAPE = (1, 2, 2, 3)
X = [0, 0, 0, 1, 1, 1, -1, -1, -1, -2, -2, -2]
VALUES = {
    "a": X,
    "b": X,
    "m": [2, 1, 1],
    "c": [3, 0, 0],
    "s": [0, 0, 0, 2, 2, 2, -2, -2, -2, -4, -4, -4],
    "y": [3, 0, 0, 7, 2, 2, -1, -2, -2, -5, -4, -4],
}
RECTIFIED = [3, 0, 0, 7, 2, 2, 0, 0, 0, 0, 0, 0]
SCALES = {"a": 0.25, "b": 0.25, "m": 0.25, "c": 0.25, "s": 0.5, "y": 0.5, "p": 0.25}
OFFSETS = {"a": 10, "b": 11, "m": 12, "c": 13, "s": 14, "y": 15, "p": 10}


class Case(NamedTuple):
    dtype: str
    outputs: str
    relu: bool = False
    quantise_product: bool = False

    def tensor(self, name):
        values = np.array(RECTIFIED if self.relu and name == "y" else VALUES[name])
        if self.dtype != "float32":
            values = values / SCALES[name] + OFFSETS[name]
        return values.astype(self.dtype).reshape(SHAPE if values.size > 3 else -1)

    @property
    def inputs(self):
        return {name: self.tensor(name) for name in "ab"}

    @property
    def expected(self):
        return {name: self.tensor(name) for name in self.outputs}

    @property
    def model(self):
        weights = {name: self.tensor(name) for name in "mc"}
        if self.dtype == "float32":
            last = "r = Add(p, c)  y = Relu(r)" if self.relu else "y = Add(p, c)"
            body = f"s = Add(a, b)  p = Mul(s, m)  {last}"
        else:
            for name, scale in SCALES.items():
                weights[f"{name}_scale"] = np.float32(scale)
                weights[f"{name}_offset"] = np.array(OFFSETS[name], self.dtype)
            product = "p_real = Mul(s_real, m_real)"
            if self.quantise_product:
                product = _requantised("p", "Mul(s_real, m_real)")
            body = f"""{" ".join(map(_dequantised, "abmc"))}
                {_requantised("s", "Add(a_real, b_real)")}  {product}
                {_requantised("y", "Add(p_real, c_real)")}"""
        type = f"{self.dtype.removesuffix('32')}[1,2,2,3]"
        outputs = ", ".join(f"{type} {name}" for name in self.outputs)
        return parse(f"({type} a, {type} b) => ({outputs}) {{ {body} }}", **weights)


def _dequantised(name):
    return f"{name}_real = DequantizeLinear({name}, {name}_scale, {name}_offset)"


def _requantised(name, formula):
    quantised = f"{name} = QuantizeLinear({name}_exact, {name}_scale, {name}_offset)"
    return f"{name}_exact = {formula}  {quantised}  {_dequantised(name)}"


CASES = [
    Case(dtype, outputs, relu)
    for dtype, relu in (("float32", False), ("int8", False), ("uint8", False), ("float32", True))
    for outputs in ("y", "sy")
]
