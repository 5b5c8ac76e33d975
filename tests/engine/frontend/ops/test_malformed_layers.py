"""Normalisations, pools, running totals and recurrent layers say what is wrong with a node."""

import numpy as np
import pytest

from engine.errors import Refusal
from tests.support.models import normal
from tests.support.operators import ints, run_node

VECTOR, CUBE = normal(2), normal(1, 2, 2)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("InstanceNormalization", [VECTOR] * 3, {}, "batch, channels"),
        ("GroupNormalization", [VECTOR] * 3, {"num_groups": 1}, "batch, channels"),
        ("LRN", [CUBE], {"size": 0}, "size must be 1 or more"),
        ("GlobalLpPool", [CUBE], {"p": 0}, "p must not be 0"),
        ("CumSum", [CUBE, ints(0, 1)], {}, "must be one integer"),
        ("RNN", [VECTOR, CUBE, CUBE], {}, "must have rank 3"),
        ("RNN", [CUBE, CUBE, CUBE.astype(np.int32)], {}, "of one float type"),
    ],
)
def test_it_is_refused(operator, inputs, attributes, message):
    with pytest.raises(Refusal, match=message):
        run_node(operator, 21, *inputs, **attributes)
