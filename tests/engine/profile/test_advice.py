import pytest

from engine.errors import InvalidInput, InvalidOption
from engine.profile import Bounds, advise, profile_model
from tests.support.profiles import WIDTH, compiled, perceptron


def choices(model=None, shapes=None, tiles=16, **bounds):
    model = compiled(model or perceptron(layers=8), tiles=tiles)
    return advise(model, shapes or {}, Bounds(**bounds)).choices


def test_the_choices_are_few_with_the_safe_first_and_then_the_fastest():
    found = choices()
    assert 3 <= len(found) <= 12
    assert found == sorted(found, key=lambda c: (c.verdict != "fits", -c.samples_per_second))
    assert (found[0].verdict, found[0].ipus, found[0].partials) == ("fits", 4, "fp16")
    assert any((choice.ipus, choice.precision) == (1, "model") for choice in found)


def test_no_safe_batch_within_the_bounds_is_much_faster_than_the_first_choice():
    best, *_ = found = choices(max_ipus=2, max_latency=3e-4)
    assert all(choice.ipus <= 2 and choice.seconds <= 3e-4 for choice in found)
    model = compiled(perceptron(layers=8), 2, 16, precision="fp16", partials="fp16")
    profiles = [profile_model(model, {"h0": (batch, WIDTH)}) for batch in range(8, 800, 40)]
    rates = [p.samples_per_second for p in profiles if p.verdict == "fits" and p.seconds <= 3e-4]
    assert 0 < len(rates) < len(profiles)
    assert max(rates) < 1.1 * best.samples_per_second


def test_a_model_that_needs_more_than_the_usual_ipus_gets_them_unless_that_is_ruled_out():
    deep = perceptron(batch=4, layers=40)
    assert min(choice.ipus for choice in choices(deep, tiles=2)) > 4
    assert choices(deep, tiles=2, max_ipus=2) == []


def test_a_static_model_keeps_its_shape_and_a_bound_that_nothing_meets_leaves_nothing():
    assert {choice.batch for choice in choices(perceptron(batch=8))} == {1}
    assert choices(max_latency=1e-9) == []


def test_bad_bounds_and_shapes_are_refused():
    for bounds in ({"max_ipus": 0}, {"max_ipus": 65}, {"max_latency": 0}, {"max_latency": 1e999}):
        with pytest.raises(InvalidOption, match="must be"):
            choices(**bounds)
    with pytest.raises(InvalidInput, match="expects shape"):
        choices(shapes={"h0": (1, 3)})
