"""Patterns mean what they do to RE2, which onnxruntime uses too."""

import numpy as np
import pytest

from engine import InferenceSession
from engine.errors import EngineError
from tests.support.domains import in_domain
from tests.support.models import assert_agrees
from tests.support.operators import one_node, run_node

TEXTS = np.array(["café noir", "abcd ab", "", "Été\n", "Ωμέγα", "a.b", "٣4", "x,,y ;z"], object)


def tokenizer(texts, mincharnum=1, **rule):
    options = {"types": ["object"], "mark": 0, "pad_value": "#", "mincharnum": mincharnum}
    return in_domain("com.microsoft", 1, "Tokenizer", texts, **options, **rule)


@pytest.mark.parametrize(
    "pattern",
    [r"\p{Greek}+", "[[:alpha:] ]+", r"\Qa.b\E", r"\d+", r"\pN+", r"(?i)éTÉ\s", "...$\n?", ""],
)
def test_full_matches(pattern):
    assert_agrees(*one_node("RegexFullMatch", 20, TEXTS, pattern=pattern))


@pytest.mark.parametrize("mincharnum", [1, 3])
@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": r"\p{L}+"},
        {"tokenexp": "a|ab|abc"},
        {"tokenexp": "ab|bcd"},
        {"tokenexp": r"^\w|\b\w*"},
        {"separators": [",|,,y", r"\pZ"]},
        {"separators": ["^.", "é"]},
        {"separators": [" "], "tokenexp": "."},
    ],
)
def test_tokens(rule, mincharnum):
    assert_agrees(*tokenizer(TEXTS, mincharnum, **rule))


def test_a_pattern_that_would_backtrack_for_ever_is_answered():
    texts = np.array(["a" * 5000 + "!", "a" * 5000], object)
    assert run_node("RegexFullMatch", 20, texts, pattern="(a+)+").tolist() == [False, True]
    model, inputs = tokenizer(texts, tokenexp="(a|aa)+b|!")
    assert InferenceSession(model).run(inputs)["y0"].tolist() == [["!"], ["#"]]


@pytest.mark.parametrize("pattern", ["(", r"(a)\1", "a(?=b)", "a{2000}"])
def test_what_re2_cannot_read_is_refused_quietly(pattern, capfd):
    with pytest.raises(EngineError, match=r"cannot read the pattern .* as RE2's: \w+"):
        run_node("RegexFullMatch", 20, TEXTS, pattern=pattern)
    assert capfd.readouterr().err == ""


def test_a_token_that_is_part_of_a_character_is_refused():
    model, inputs = tokenizer(TEXTS, tokenexp=r"\C")
    with pytest.raises(EngineError, match="not whole UTF-8"):
        InferenceSession(model).run(inputs)
