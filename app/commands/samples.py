"""A request that a model will answer, as a shell command."""

import json
import shlex
from math import prod
from typing import Any, NamedTuple

from engine.signature import DYNAMIC
from engine.text.description import Task

MOST_VALUES_SPELLED_OUT = 32
IMAGE_SIDE = 224

_TEXT_REQUESTS: dict[Task, tuple[str, dict[str, Any]]] = {
    "embed": ("/v1/embeddings", {"input": "hello"}),
    "rerank": ("/v1/rerank", {"query": "a bird", "documents": ["a cat", "a red kite"]}),
    "classify": ("/classify", {"input": "hello"}),
    "generate": ("/v1/completions", {"prompt": "The night ferry", "max_tokens": 16}),
}


class Sample(NamedTuple):
    path: str
    body: str
    is_piped: bool = False  # `body` is a command that prints the body

    def command(self, url: str, *, has_key: bool) -> str:
        """The key is named and not shown, so that the line can be shared."""
        curl = f"curl {shlex.quote(url + self.path)}"
        if has_key:
            curl += ' -H "Authorization: Bearer ${IPUSERVE_API_KEY:-$IPUSERVE_ADMIN_KEY}"'
        if self.is_piped:
            return f"{self.body} | {curl} -d @-"
        return f"{curl} -d {shlex.quote(self.body)}"


def text_request(name: str, task: Task) -> Sample:
    path, fields = _TEXT_REQUESTS[task]
    return Sample(path, json.dumps({"model": name, **fields}))


def tensor_request(model: dict[str, Any]) -> Sample:
    """`model` is the answer to an upload."""
    path = f"/v2/models/{model['name']}/versions/{model['version']}/infer"
    tensors = [
        {"name": spec["name"], "datatype": spec["datatype"], "shape": _sized(spec["shape"])}
        for spec in model["inputs"]
        if not spec.get("optional")
    ]
    if all(prod(tensor["shape"]) <= MOST_VALUES_SPELLED_OUT for tensor in tensors):
        inputs = [x | {"data": [_value(x["datatype"])] * prod(x["shape"])} for x in tensors]
        return Sample(path, json.dumps({"inputs": inputs}))
    # An image's values would not fit on a command line.
    sources = [f"dict({x}, data=[{_value(x['datatype'])!r}] * {prod(x['shape'])})" for x in tensors]
    script = f"import json; print(json.dumps(dict(inputs=[{', '.join(sources)}])))"
    return Sample(path, f"python3 -c {shlex.quote(script)}", is_piped=True)


def _sized(shape: list[int]) -> list[int]:
    """Open axes get 1, but for an image's sides, which a network shrinks."""
    is_image = len(shape) == 4 and shape[1:].count(DYNAMIC) >= 2
    side, channels = (IMAGE_SIDE, 3) if is_image else (1, 1)
    sizes = [1, channels if shape[-1:] == [DYNAMIC] else side, *[side] * len(shape)]
    return [size if given == DYNAMIC else given for given, size in zip(shape, sizes, strict=False)]


def _value(datatype: str) -> object:
    if "INT" in datatype:
        return 0  # an index into any table
    return {"BYTES": "text", "BOOL": True}.get(datatype, 0.5)
