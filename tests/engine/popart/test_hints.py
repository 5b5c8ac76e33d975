"""What a script or a file asks of the chip moves the estimates, and never the answers."""

import numpy as np
import onnx
import pytest
from onnx import helper

import engine
from engine import popart
from simulator import Device
from tests.support.models import assert_close, normal
from tests.support.popart import session_of, step
from tests.support.server import Server

X = normal(256, 256, dtype=np.float16)
SMALL_CHIP = {"tilesPerIPU": 16}


def layers(*ipus):
    """Returns the builder and the products. A layer whose IPU is None is not placed."""
    builder = popart.Builder()
    y, products = builder.addInputTensor(popart.TensorInfo(X), "x"), []
    for at, ipu in enumerate(ipus):
        weights = builder.addInitializedInputTensor(normal(256, 256, seed=at, dtype=X.dtype) / 16)
        products.append(builder.aiOnnx.matmul([y, weights]))
        y = builder.aiGraphcore.gelu(products[-1:])
        if ipu is not None:
            builder.virtualGraph([products[-1], y], ipu)
    builder.addOutputTensor(y)
    return builder, products


def profile(builder, **device):
    return engine.InferenceSession(builder.getModelProto(), device=Device(**device)).profile()


def cycles(builder, **options):
    session = session_of(builder, builder.getOutputTensorIds(), device=SMALL_CHIP, **options)
    step(session, {"x": X})
    return session.getCycleCount()


def ipus_of_products(profile):
    return [it.ipu for it in profile.steps if "MatMul" in it.operators]


@pytest.mark.parametrize("ipus", [[0, 0, 0, 1], [1, 0, 1, 0], [1, 1, 1, 1]])
def test_each_layer_runs_where_the_file_places_it(ipus):
    assert ipus_of_products(profile(layers(*ipus)[0], ipus=2)) == ipus


def test_a_call_s_placement_holds_for_its_subgraph():
    builder, [product] = layers(0)
    body = builder.createSubgraphBuilder()
    body.addOutputTensor(body.aiOnnx.matmul([body.addUntypedInputTensor()] * 2))
    with builder.virtualGraph(1):
        builder.addOutputTensor(*builder.aiGraphcore.call([product], 1, body))
    assert ipus_of_products(profile(builder, ipus=2)) == [0, 1]


def test_a_model_is_spread_over_the_device_only_if_it_asks():
    def busy_ipus(builder, **options):
        session = session_of(
            builder, builder.getOutputTensorIds(), device={"numIPUs": 2}, **options
        )
        lines = session.getSummaryReport().splitlines()
        return [line[:5] for line in lines if line.startswith("IPU") and ": 0 steps" not in line]

    unplaced, _ = layers(None, None)
    assert busy_ipus(unplaced) == ["IPU 0"]
    assert busy_ipus(unplaced, virtualGraphMode=popart.VirtualGraphMode.Auto) == ["IPU 0", "IPU 1"]
    assert busy_ipus(layers(1, 1)[0], virtualGraphMode=popart.VirtualGraphMode.Manual) == ["IPU 1"]


def test_a_smaller_memory_proportion_trades_time_for_memory():
    builder, [product] = layers(None)
    roomy, usual = profile(builder, tiles_per_ipu=16), cycles(builder)
    by_option = cycles(builder, matmulOptions={"availableMemoryProportion": "0.05"})
    assert cycles(builder, convolutionOptions={"availableMemoryProportion": "0.05"}) == usual
    builder.setAvailableMemoryProportion(product, 0.05)
    tight = profile(builder, tiles_per_ipu=16)
    assert tight.memory.peak_tile_bytes < roomy.memory.peak_tile_bytes
    assert tight.cycles == by_option > roomy.cycles


def test_half_partials_are_faster_and_a_node_s_own_come_first():
    builder, [product] = layers(None)
    usual, by_option = cycles(builder), cycles(builder, partialsTypeMatMuls="half")
    builder.setPartialsType(product, "HALF")
    assert profile(builder, tiles_per_ipu=16).cycles == by_option < usual
    builder.setPartialsType(product, "FLOAT")
    assert cycles(builder, partialsTypeMatMuls="half") == usual


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("__ipu_number", -1),
        ("__ipu_number", "one"),
        ("__available_memory", 0.0),
        ("__available_memory", float("nan")),
        ("__partials_type", b"\xff"),
    ],
)
def test_a_hint_that_makes_no_sense_changes_nothing(name, value):
    builder, _ = layers(None, None)
    model = onnx.load_from_string(builder.getModelProto())
    model.graph.node[0].attribute.append(helper.make_attribute(name, value))
    hinted = engine.InferenceSession(model, device=Device(ipus=2)).profile()
    assert hinted.steps == profile(builder, ipus=2).steps


def test_a_file_placed_on_more_ipus_than_there_are_still_runs_and_is_served(tmp_path):
    placed, _ = layers(0, 3)
    [y] = placed.getOutputTensorIds()
    expected = step(session_of(layers(None, None)[0], [y]), {"x": X})[y]
    with pytest.warns(match="need 4 IPUs, and it has 1"):
        assert_close(step(session_of(placed, [y]), {"x": X})[y], expected)
    with Server(tmp_path) as server:
        server.put("placed", placed.getModelProto())
        assert_close(server.infer("placed", {"x": X})[y], expected)
