"""The codings of a body, and the choice of one for a reply."""

import re
import zlib
from functools import lru_cache

from app.protocol.content import Content

WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}
MAX_COMPRESSED_REPLY = 32 << 20  # tritonclient refuses to inflate more

_OFFER = re.compile(r"([\w*]+)\s*(?:;\s*q=(\d(?:\.\d*)?))?")


@lru_cache(maxsize=64)
def preferred_coding(accept_encoding: bytes) -> str | None:
    """The coding that the client ranks above all others.

    Most HTTP libraries list several unasked, and compressing floats for them would only cost time.
    """
    offers = _OFFER.findall(accept_encoding.decode("latin-1").lower())
    ranks = {name: float(q or 1) for name, q in offers if name in (*WINDOW_BITS, "identity")}
    best = [name for name, rank in ranks.items() if rank == max(ranks.values()) > 0]
    return best[0] if len(best) == 1 and best[0] in WINDOW_BITS else None


def compressed(content: Content, coding: str) -> Content:
    if content.size > MAX_COMPRESSED_REPLY:
        return content
    body = zlib.compress(b"".join(content.parts), level=1, wbits=WINDOW_BITS[coding])
    return Content([body], (*content.headers, (b"content-encoding", coding.encode())))
