import numpy as np

from engine.cache import Cache
from tests.support.compiled import compiled
from tests.support.models import normal, parse


def test_a_cycle_slightly_too_long_still_mostly_hits():
    cache, made = Cache(500), []
    for _ in range(6):
        made.clear()
        for key in range(520):
            cache.get(key, lambda: made.append(1) or True)
    assert len(cache) == 500
    assert 20 <= len(made) < 520 / 8


def test_items_count_by_their_size_and_the_newest_always_stays():
    cache = Cache(100)
    for key in range(20):
        cache.put(key, "small", 10)
    assert len(cache) == 10
    cache.put("large", "large", 500)
    assert (len(cache), cache.find("large")) == (1, "large")


def test_many_small_executables_are_all_kept():
    model = compiled(parse("(float[N] x) => (float[N] y) { y = Relu(x) }"))
    for _ in range(2):
        for length in range(1, 701):
            model.run({"x": np.ones(length, np.float32)})
    assert model.meter.compiles == 700


def test_a_loop_whose_state_grows_compiles_only_in_its_first_run():
    text = """(int64 trips, float[1] x) => (float[?] y) { go = Constant<value = bool {1}>()
        y = Loop(trips, go, x) <body = b (int64 i, bool on, float[?] s) => (bool more, float[?] t) {
            more = Identity(on)  t = Concat<axis = 0>(s, x) }> }"""
    model, inputs = compiled(parse(text)), {"trips": np.array(1100), "x": normal(1)}
    model.run(inputs)
    compiles = model.meter.compiles
    assert model.run(inputs).outputs["y"].shape == (1101,)
    assert model.meter.compiles == compiles


def test_an_executable_pays_for_the_constants_of_its_own_shape():
    text = """(float[N] x) => (float[N] y) {
        n = Shape(x)  p = Slice(table, zero, n)  y = Add(x, p) }"""
    model = compiled(parse(text, table=normal(1 << 18), zero=np.array([0])))
    known = set()
    first, second = (model.executable({"x": (n,)}).own_bytes(known) for n in (1 << 18, 1 << 17))
    assert second - first == 4 << 17
