import json
import subprocess

import numpy as np
import pytest

from app.commands.suggestions import tensor_request
from app.protocol.example import example_of
from engine.datatypes import DTYPES
from engine.frontend.load import load_model
from tests.support.decoders import (
    SIZE,
    TOKEN_BYTES,
    VOCABULARY,
    genai_decoder,
    merged_decoder,
    optimum_decoder,
    scripted_decoder,
)
from tests.support.models import oracle, parse


def example_for(model, *arguments):
    return example_of(load_model(model.SerializeToString()).signature, *arguments)


def feed_of(example):
    """What the line that `ipuserve deploy` prints would send."""
    sample = tensor_request("any", "1", example)
    body = subprocess.check_output(sample.body, shell=True) if sample.is_piped else sample.body
    return {
        x["name"]: np.array(x["data"], DTYPES[x["datatype"]]).reshape(x["shape"])
        for x in json.loads(body)["inputs"]
    }


@pytest.mark.parametrize(
    "model",
    [optimum_decoder(), merged_decoder(), genai_decoder(), scripted_decoder({}, VOCABULARY)],
    ids=["optimum", "merged", "genai", "batch on a later axis"],
)
def test_a_decoder_gets_one_step(model):
    logits = oracle(model, feed_of(example_for(model, TOKEN_BYTES)))["logits"]
    assert logits.shape == (1, 1, VOCABULARY) and np.isfinite(logits).all()


def test_a_mask_has_no_size_of_its_own_and_an_open_head_size_is_found():
    example = example_for(genai_decoder(), TOKEN_BYTES)
    assert example.sizes == {"B": 1, "S": 1, "P": 8, "kv_cache_dim": SIZE}
    assert example.inputs[1].axes == [["B"], ["P", "S"]]


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("float[N,C,H,W]", [1, 3, 224, 224]),
        ("uint8[N,H,W,3]", [1, 224, 224, 3]),
        ("float[1,3,48,W]", [1, 3, 48, 224]),
        ('float["?",3,"?","?"]', [1, 3, 224, 224]),
        ("float[N,1,D,H,W]", [1, 1, 32, 32, 32]),
        ("float[N,80,T]", [1, 80, 512]),
        ("float[N,T,80]", [1, 8, 80]),
        ("int64[?,?]", [1, 8]),
        ("float", []),
    ],
)
def test_sizes_suit_what_an_input_looks_like(declared, shape):
    example = example_for(parse(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    assert example.shape(example.inputs[0]) == shape
