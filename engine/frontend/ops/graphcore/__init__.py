"""The operators that PopART's builder writes, as they behave in inference.

Their attributes are declared in the order in which that builder takes them.
"""

from functools import partial

from engine.frontend.registry import operator

DOMAIN = "ai.graphcore"
graphcore_operator = partial(operator, domain=DOMAIN)
