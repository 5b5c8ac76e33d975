"""The notation for an input's shape and a dimension's size, in a query and on the command line."""

import re
from collections.abc import Iterable

from engine.errors import InvalidOption

_SHAPE = re.compile(r"(.+):\s*\[?((?:\s*[0-9]{1,18}\s*(?:[,x]|(?=\]?\Z)))*)\]?", re.DOTALL)
_DIM = re.compile(r"(.+?)\s*[:=]\s*([0-9]{1,18})", re.DOTALL)


def parse_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Each is NAME:1,128. A name may hold colons, and a scalar has no sizes."""
    shapes = {}
    for text in texts:
        if not (match := _SHAPE.fullmatch(text.strip())):
            raise InvalidOption(f"the shape {text!r} must be a name and sizes, as in NAME:1,128")
        if match[1] in shapes:
            raise InvalidOption(f"the shape of {match[1]!r} is given twice")
        shapes[match[1]] = tuple(map(int, re.findall("[0-9]+", match[2])))
    return shapes


def parse_dims(texts: Iterable[str]) -> dict[str, int]:
    """Each is NAME:8."""
    dims = {}
    for text in texts:
        if not (match := _DIM.fullmatch(text.strip())):
            raise InvalidOption(f"the dim {text!r} must be a name and one size, as in NAME:8")
        if match[1] in dims:
            raise InvalidOption(f"the size of the dimension {match[1]!r} is given twice")
        dims[match[1]] = int(match[2])
    return dims
