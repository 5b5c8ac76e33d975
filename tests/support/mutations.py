"""Seeded damage to a valid model and its inputs, of the kinds that exporters and callers do."""

import random
import warnings

import numpy as np
from onnx import AttributeProto, ModelProto, defs, helper, numpy_helper, printer

from engine.errors import Refusal
from engine.frontend.registry import LOWERINGS
from tests.support.compiled import compiled

LIMITS = {"max_tensor_bytes": 1 << 20, "max_folded_bytes": 1 << 20}
INTEGERS = [-(1 << 63), -(1 << 31), -7, -2, -1, 0, 0, 1, 2, 3, 5, 8, 16, 1 << 31, (1 << 63) - 1]
FLOATS = [-np.inf, -1e30, -1.0, 0.0, 1e-30, 0.5, 2.0, 1e30, np.inf, np.nan]
STRINGS = ["", "a", "1e999", "-", "NONE", "linear", "...", "é"]
DTYPES = [helper.tensor_dtype_to_np_dtype(code) for code in sorted(helper.get_all_tensor_dtypes())]
DTYPES += map(np.dtype, ["f4", "f8", "i4", "i8", "?", "O"] * 3)


def assert_only_refuses(model, inputs, mutants=6):
    """Damaged copies of a model run or are refused: any other exception fails the test."""
    rng = random.Random(model.SerializeToString(deterministic=True))
    for _ in range(mutants):
        mutant = Mutant(model, inputs, rng)
        try:
            mutant.is_refused()
        except Exception as fault:
            fault.add_note(f"on {printer.to_text(mutant.model)[:2000]}")
            raise


class Mutant:
    """Each method whose name begins with `change` does one kind of damage, to one node."""

    def __init__(self, model, inputs, rng):
        self.model, self.inputs, self.rng = ModelProto(), dict(inputs), rng
        self.model.CopyFrom(model)
        self.graph, self.node = rng.choice(list(_nodes(self.model.graph)))
        for _ in range(rng.choice([1, 1, 2])):
            getattr(self, rng.choice(CHANGES))()
        self._declare_inputs()

    def is_refused(self):
        """Any other exception is raised."""
        try:
            with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
                compiled(self.model, LIMITS).run(self.inputs)
        except Refusal:
            return True
        return False

    def change_attribute_value(self):
        if not self.node.attribute:
            self.change_attribute_type()
            return
        attribute = self.rng.choice(self.node.attribute)
        if attribute.type == AttributeProto.GRAPH:
            self._resize(self.rng.choice([attribute.g.input, attribute.g.output]))
        elif attribute.type == AttributeProto.TENSOR:
            change = self.rng.choice([self._reshaped, self._retyped, self._refilled])
            attribute.t.CopyFrom(
                numpy_helper.from_array(change(numpy_helper.to_array(attribute.t)))
            )
        elif (items := attribute.ints or attribute.floats or attribute.strings) and self._half():
            self._resize(items)
        elif items:
            items[self.rng.randrange(len(items))] = self._like(items[0])
        elif attribute.type in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING):
            value = self._like(helper.get_attribute_value(attribute))
            attribute.CopyFrom(helper.make_attribute(attribute.name, value))

    def change_attribute_type(self):
        """Or add an attribute, of any type."""
        lowerings = LOWERINGS.get((self.node.domain, self.node.op_type), ())
        names = {name for lowering in lowerings for name in lowering.signature.parameters}
        if defs.has(self.node.op_type, self.node.domain):
            names = defs.get_schema(self.node.op_type, self.node.domain).attributes
        name, kind = self.rng.choice(sorted(names) or ["axis"]), self.rng.choice([0, 0, 0.0, b""])
        values = [self._like(kind) for _ in range(self.rng.randint(1, 4))]
        value = self.rng.choice([values[0], values[0], values, numpy_helper.from_array(np.ones(2))])
        kept = [attribute for attribute in self.node.attribute if attribute.name != name]
        del self.node.attribute[:]
        self.node.attribute.extend([*kept, helper.make_attribute(name, value)])

    def change_counts(self):
        self._resize(self.rng.choice([self.node.input, self.node.output, self.node.attribute]))

    def change_wiring(self):
        names = self.rng.choice([self.node.input, self.node.input, self.node.output])
        if names:
            names[self.rng.randrange(len(names))] = self.rng.choice(["", "", *self.inputs])

    def change_to_sequence(self):
        if self.node.input:
            at, name = self.rng.randrange(len(self.node.input)), f"made{len(self.graph.node)}"
            kind = self.rng.choice(["SequenceConstruct", "SplitToSequence", "Optional"])
            self.graph.node.append(helper.make_node(kind, [self.node.input[at]], [name]))
            self.node.input[at] = name

    def change_opset(self):
        self.rng.choice(self.model.opset_import).version = self.rng.randint(1, 29)

    def change_declared_outputs(self):
        for info in self.graph.output:
            info.ClearField("type")

    def change_shape(self):
        self._change_inputs(self._reshaped)

    def change_dtype(self):
        dtype = self.rng.choice(DTYPES)
        self._change_inputs(lambda x: self._retyped(x, dtype))

    def change_data(self):
        self._change_inputs(self._refilled)

    def _change_inputs(self, change):
        for name in self.rng.sample(list(self.inputs), len(self.inputs)):
            x = self.inputs[name]
            if isinstance(x, list):
                self.inputs[name] = [change(item) if self._half() else item for item in x]
            elif x is not None:
                self.inputs[name] = change(x)
            if self.rng.random() < 0.7:
                break

    def _reshaped(self, x):
        shape = list(x.shape)
        if shape and self._half():
            shape[self.rng.randrange(x.ndim)] = self.rng.choice([0, 0, 1, 2, 3, 7])
        elif self._half():
            shape = shape[: self.rng.randint(0, x.ndim)] if self._half() else shape[1:]
        else:
            shape.insert(self.rng.randint(0, x.ndim), self.rng.choice([0, 1, 1, 2]))
        return np.resize(x, shape) if x.size else self._retyped(np.zeros(shape), x.dtype)

    def _retyped(self, x, dtype=None):
        dtype = self.rng.choice(DTYPES) if dtype is None else dtype
        numbers = np.ones(x.shape) if x.dtype.kind in "Oc" else x.astype(float)
        with np.errstate(all="ignore"):
            return (numbers.astype(str) if dtype.kind == "O" else numbers).astype(dtype)

    def _refilled(self, x):
        x = x.copy()
        value = self.rng.choice({"O": STRINGS, "i": INTEGERS}.get(x.dtype.kind, FLOATS))
        where = self.rng.randrange(x.size) if x.size and self._half() else slice(None)
        with np.errstate(all="ignore"):
            x.reshape(-1)[where] = np.array([value]).astype(x.dtype)[0]
        return x

    def _declare_inputs(self):
        """As what they now are. Some become weights, which takes other paths."""
        graph, constant_share = self.model.graph, self.rng.choice([0, 0, 0.5, 1])
        for info in list(graph.input):
            x = self.inputs.get(info.name)
            if isinstance(x, list) and info.type.HasField("sequence_type"):
                info.type.sequence_type.elem_type.tensor_type.ClearField("shape")
            elif isinstance(x, np.ndarray) and self.rng.random() < constant_share:
                graph.initializer.append(numpy_helper.from_array(x, info.name))
                graph.input.remove(info)
                del self.inputs[info.name]
            elif isinstance(x, np.ndarray):
                code = helper.np_dtype_to_tensor_dtype(x.dtype)
                info.CopyFrom(helper.make_tensor_value_info(info.name, code, x.shape))

    def _resize(self, items):
        if items and self.rng.random() < 0.4:
            items.append(self.rng.choice(items))
        elif items:
            del items[self.rng.choice([slice(1), slice(-1, None), slice(None)])]

    def _like(self, value):
        if isinstance(value, bytes):
            return self.rng.choice([b"\xff", *map(str.encode, STRINGS)])
        return self.rng.choice(INTEGERS if isinstance(value, int) else FLOATS)

    def _half(self):
        return self.rng.random() < 0.5


CHANGES = [name for name in vars(Mutant) if name.startswith("change")]
CHANGES += ["change_shape", "change_shape", "change_data", "change_attribute_value"]


def _nodes(graph):
    for node in graph.node:
        yield graph, node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
