import pytest
import torch

from tests.nn import expected
from tests.nn.models import K, fp8_layer, uneven
from torch_fp8_ascend.testing.formats import assert_matches


@pytest.mark.parametrize(
    ("recipe", "activations", "strict"),
    [
        ("tensorwise", "static", False),
        ("rowwise", "static", True),
        ("rowwise", "dynamic", False),
        ("128x128", "dynamic", False),
        ("1x32", "static", False),
    ],
)
def test_the_graph_is_plain_aten_with_any_batch(recipe, activations, strict):
    layer, batch = fp8_layer(recipe, activations), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        layer, (uneven(6, K),), dynamic_shapes=[{0: batch}], strict=strict
    )
    nodes = program.run_decompositions().graph.nodes
    ops = [str(node.target) for node in nodes if node.op == "call_function"]
    assert ops.count("aten._scaled_mm.default") == 1 and "fp8_ascend" not in "".join(ops)
    x = uneven(9, K)
    assert_matches(program.module()(x), expected.of_layer(layer, x))
