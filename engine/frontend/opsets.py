"""Finds the lowering of each node, and collects what is unsupported."""

from collections.abc import Iterable, Mapping

from onnx import NodeProto, OperatorSetIdProto, defs

from engine.errors import InvalidModel, UnsupportedOperators
from engine.frontend.functions import ParseBody, lowering_by_body
from engine.frontend.registry import Lowering, find_lowering

OLDEST = 7
NEWEST = {"": defs.onnx_opset_version(), "ai.onnx.ml": defs.onnx_ml_opset_version()}

Opsets = Mapping[str, int]


def standard(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> Opsets:
    return {standard(entry.domain): entry.version for entry in imports}


class Resolver:
    def __init__(self, parse_body: ParseBody) -> None:
        self._parse_body = parse_body
        self._found: dict[tuple[object, ...], Lowering] = {}
        self._unsupported: dict[str, str] = {}  # what is lacking, and the first node to need it

    def resolve(
        self, node: NodeProto, name: str, opsets: Opsets, inputs: int, attributes: Iterable[str]
    ) -> Lowering | None:
        domain, operator, keywords = standard(node.domain), node.op_type, tuple(attributes)
        if not domain and domain not in opsets:
            raise InvalidModel("the model does not say which opset of ai.onnx it uses")
        opset = opsets.get(domain, 1)
        key = (domain, operator, opset, inputs, keywords)
        if lowering := self._found.get(key):
            return lowering
        subject = f"{operator} (domain {domain or 'ai.onnx'}, version {opset})"
        if not (version := _known_version(domain, operator, opset)):
            known = f"{1 if domain else OLDEST} to {NEWEST.get(domain, 'the newest')}"
            self._unsupported.setdefault(f"{subject}: convert it to an opset from {known}", name)
            return None
        written = find_lowering(domain, operator, version)
        lowering = written or lowering_by_body(node, domain, version, self._parse_body)
        if lowering is None:
            self._unsupported.setdefault(subject, name)
        elif mismatch := lowering.mismatch(inputs, keywords):
            self._unsupported.setdefault(f"{subject}: {mismatch}", name)
        else:
            if written:
                self._found[key] = written
            return lowering
        return None

    def finish(self) -> None:
        if self._unsupported:
            listed = "; ".join(f"{it}, at node {node!r}" for it, node in self._unsupported.items())
            raise UnsupportedOperators(f"unsupported operators: {listed}")


def _known_version(domain: str, operator: str, opset: int) -> int | None:
    """An opset that the lowerings cover, and in which the operator means what it does in this."""
    if not 1 <= opset <= NEWEST.get(domain, 1 << 16):
        return None
    if domain or opset >= OLDEST:
        return opset
    if defs.has(operator, OLDEST, domain):
        return OLDEST if defs.get_schema(operator, OLDEST, domain).since_version <= opset else None
    return OLDEST
