"""Ordinary Keras models gather nothing. These are a sample of the steps of tools/op_coverage.py."""

import pytest
from keras_cases import CASES, ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    "name",
    [
        "layers/Conv2D, dilated",
        "layers/GroupNormalization, any length",
        "layers/MultiHeadAttention, masked, any length",
        "preprocessing/RandomRotation, any size",
        "preprocessing/StringLookup",
        "losses/ignore_class",
        "losses/CTC",
        "metrics/AUC, masked",
        "metrics/MeanIoU",
        "optimizers/mixed_float16, with an embedding",
    ],
)
def test_a_step_gathers_nothing(name):
    assert CASES[name]().partitioned().gathers == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layers/GRU", "layers/LSTM, with dropout, masked, any length"])
def test_xla_compiles_a_recurrent_layer_and_its_gradient(name):
    step = CASES[name]()
    simulation = step.partitioned(xla="model")
    assert simulation.gathers == []
    compiled = [node for node in simulation.partitioned.lowered("model").walk() if node.type == "Compiled"]
    assert [each.type for node in compiled for each in node.walk()].count("While") == 2
    simulation.check(step.arrays, [ROWS - 2, 0, 2], 1e-4)


def test_a_convolution_is_padded_only_where_a_shard_may_be_empty():
    partitioned = CASES["layers/Conv2D"]().partitioned().partitioned
    for allows_empty_shards in False, True:
        (node,) = (each for each in partitioned.lowered("off", allows_empty_shards).nodes if each.type == "Conv2D")
        assert (node.function is not None) == allows_empty_shards
