"""Silicon runs the tests of the fused layers, on the kernels that a 950 gets."""

import pytest

from tests.devices import set_target
from tests.hopper.posing import on_hopper
from tests.lowerings import test_fusion_layers

pytestmark = pytest.mark.cuda
# These compare two tiles' results, and Hopper sums a tall tile in fewer bits than a short one.
_LEFT_OUT = (
    "test_two_weights_that_lie_differently",
    "test_a_grouped_gemms_scales_and_bias_may_be_shared_or_each_groups_own",
)
_TESTS = {k: x for k, x in vars(test_fusion_layers).items() if k.startswith("test_")}
globals().update({name: test for name, test in _TESTS.items() if name not in _LEFT_OUT})


@pytest.fixture(autouse=True)
def posing(monkeypatch):
    set_target(monkeypatch, on_hopper("950"))
