"""Operators with regular expressions. RE2 reads them, so a search is linear in the text."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import re2

from engine.frontend.ops.strings import check_strings, each, split_each, utf8
from engine.frontend.registry import operator
from engine.frontend.segment import Deferred
from engine.frontend.tensor import Tensor, emit
from simulator.ir.dtypes import BOOL, Array
from simulator.ir.errors import DeviceError
from simulator.primitives.host import HostMap

Pattern: TypeAlias = Any  # re2 declares no types


def _compiled(pattern: str, *, longest: bool = False) -> Pattern:
    options = re2.Options()
    options.log_errors, options.never_capture, options.longest_match = False, True, longest
    try:
        return re2.compile(utf8(pattern), options)
    except re2.error as fault:
        reason = fault.args[0].decode(errors="replace")
        raise DeviceError(f"cannot read the pattern {pattern!r} as RE2's: {reason}") from fault


@operator("RegexFullMatch")
def regex_full_match(x: Tensor, *, pattern: str = "") -> Tensor:
    check_strings(x)
    return emit(HostMap(_matches, BOOL, (_compiled(pattern),)), x)


def _matches(strings: Array, pattern: Pattern) -> Array:
    return each(strings, lambda text: pattern.fullmatch(utf8(text))).astype(bool)


# These search bytes, because re2 encodes a whole str again for every search in it.


def _next_character(text: bytes, at: int) -> int:
    at += 1
    while at < len(text) and text[at] & 0xC0 == 0x80:  # a continuation byte of UTF-8
        at += 1
    return at


def _tokens(text: bytes, token: Pattern, shortest: int) -> Iterator[bytes]:
    """A match that is too short is passed by one character, so a longer one may overlap it."""
    at = 0
    while at < len(text) and (found := token.search(text, at)):
        if len(found[0].decode()) >= shortest:
            yield found[0]
            at = found.end()
        else:
            at = _next_character(text, found.start())


def _between(text: bytes, gap: Pattern) -> Iterator[bytes]:
    """An empty gap swallows the next character, as in onnxruntime."""
    at = 0
    while at < len(text) and (found := gap.search(text, at)):
        yield text[at : found.start()]
        at = found.end() if found[0] else _next_character(text, found.start())
    yield text[at:]


@operator("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> Deferred:
    """scikit-learn's text vectorisers are exported with it. Given both rules, it separates."""
    check_strings(x)
    if not (separators or tokenexp):
        raise DeviceError("it needs either separators or tokenexp")
    by_character = separators == ("",) if separators else tokenexp == "."
    patterns = [_compiled(own, longest=True) for own in separators or [tokenexp]]
    shortest, limits = max(1, mincharnum), x.trace.limits

    def pieces(text: bytes) -> list[bytes]:
        if not separators:
            return list(_tokens(text, patterns[0], shortest))
        parts = [text]
        for gap in patterns:
            parts = [piece for part in parts for piece in _between(part, gap)]
        return parts

    def cut(text: str) -> list[str]:
        try:
            parts = list(text) if by_character else [own.decode() for own in pieces(utf8(text))]
        except UnicodeDecodeError as fault:
            raise DeviceError(f"a token is not whole UTF-8: {fault}") from fault
        parts = [part for part in parts if len(part) >= shortest]
        return ["\x02", *parts, "\x03"] if mark else parts

    def tokens(strings: Array) -> Array:
        padded, _ = split_each(cut, pad_value, limits, strings)
        return padded if padded.shape[-1] > 2 * bool(mark) else padded[..., :0]  # not marks alone

    return Deferred(tokens, x)
