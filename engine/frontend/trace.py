"""Records primitives into a program, and folds those whose inputs are constants."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from engine.cache import Cache
from engine.frontend.model import OnnxNode, Symbol
from engine.frontend.tensor import Tensor
from engine.limits import Limits
from simulator.ir.constant import SMALL_BYTES, Constant, derive
from simulator.ir.dtypes import Array
from simulator.ir.primitive import Primitive
from simulator.ir.program import Mark, Node, Program, TensorType, Value

# A sequence that an earlier segment made stays on the host, so that no segment is traced for its
# length. The symbol that it is held under stands for it.
Lowered: TypeAlias = Tensor | list[Any] | Symbol | None


class Rules(NamedTuple):
    """How a model is traced."""

    limits: Limits
    recordings: Cache[Any]  # see `replay`
    mark_of: Callable[[OnnxNode], Mark] = lambda node: node.mark
    fold_all: bool = False  # even a broadcast of a constant is a constant


class Trace:
    node: OnnxNode  # the one being lowered: primitives inherit its name

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.limits = rules.limits
        self.mark: Mark = None
        self.captured: dict[Symbol, Lowered] = {}  # what the subgraphs of the node read
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.name = ""  # for the values made from now on
        self._constants: dict[Constant, Tensor] = {}
        self.touched: set[Constant] = set()  # those that the lowering made, or read the values of
        self.foldable: dict[Value, Constant] = {}  # left as steps, though their values are known

    def input(self, type: TensorType, name: str) -> Tensor:
        self.limits.check_tensor(type, name)
        self.inputs.append(Value(*type, name))
        return Tensor(self, self.inputs[-1])

    def constant(self, source: Array | Constant, name: str = "") -> Tensor:
        constant = source if isinstance(source, Constant) else Constant.of(source)
        self.touched.add(constant)
        if constant not in self._constants:
            self._constants[constant] = Tensor(self, Value.of(constant, name or self.name))
        return self._constants[constant]

    def emit(self, primitive: Primitive, *operands: Tensor) -> list[Tensor]:
        inputs = tuple([operand.value for operand in operands])
        types = primitive.infer(inputs)
        for type in types:
            self.limits.check_tensor(type, self.name)
        results: Sequence[Constant] = ()
        sources = self._all_known(inputs)
        if sources is not None and primitive.pure and not primitive.bodies:
            self.touched.update(sources)
            results = derive(primitive, sources, types)
            if self.rules.fold_all or _worth_folding(inputs, types):
                name = _weight_name(inputs)
                return [self.constant(self._affordable(result), name) for result in results]
        outputs = tuple([Value(*type, self.name) for type in types])
        if results:
            self.foldable.update(zip(outputs, results, strict=True))
        self.nodes.append(Node(primitive, inputs, outputs, (self.node.origin,), self.mark))
        return [Tensor(self, value) for value in outputs]

    def known(self, tensor: Tensor) -> Array | None:
        """A tensor's values, if they do not depend on the inputs."""
        constant = tensor.value.constant or self.foldable.get(tensor.value)
        if constant is None:
            return None
        self.touched.add(constant)
        return self._affordable(constant).evaluate()

    def finish(self, outputs: Iterable[Tensor]) -> Program:
        self._constants, self.captured = {}, {}  # they point back here: leave no cycle behind
        return Program(tuple(self.inputs), tuple(self.nodes), tuple(t.value for t in outputs))

    def _all_known(self, values: Sequence[Value]) -> list[Constant] | None:
        constants = []
        for value in values:
            if (constant := value.constant or self.foldable.get(value)) is None:
                return None
            constants.append(constant)
        return constants

    def _affordable(self, constant: Constant) -> Constant:
        if constant.peak_bytes > self.limits.max_folded_bytes:
            subject = f"the size in bytes of the folded constant {self.name!r}"
            self.limits.check("max_folded_bytes", constant.peak_bytes, subject)
        return constant


def _worth_folding(inputs: Sequence[Value], types: Sequence[TensorType]) -> bool:
    """Broadcasting or widening a large constant would trade a cheap step for tile memory."""
    if not all(value.constant for value in inputs):
        return False
    made = sum([type.nbytes for type in types])
    return made <= SMALL_BYTES or made <= sum(value.nbytes for value in set(inputs))


def _weight_name(inputs: Sequence[Value]) -> str:
    """A folded weight keeps the name that its owner knows it by."""
    return next((value.name for value in inputs if value.nbytes > SMALL_BYTES), "")
