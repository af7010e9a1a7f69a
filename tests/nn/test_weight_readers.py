"""A layer whose `weight` other code reads stays wide, and only such a layer."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import torch_fp8_ascend as fp8
from tests.inputs import FP32
from tests.nn import expected
from tests.nn.architectures import converted
from tests.nn.expected import RECIPES, snapshot
from tests.nn.models import K, N, fp8_layer
from torch_fp8_ascend.testing.formats import values

pytestmark = pytest.mark.host


def multiply(x, layer):
    return x @ layer.weight.t()


class Reader(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.config, self.is_first = SimpleNamespace(**settings), False
        names = ["called", "shape", "set_up", "dtype", "method", "passed", "split", "cached"]
        for name in names:
            self.add_module(name, nn.Linear(8, 8))
        self.listed = nn.ModuleList([nn.Linear(8, 8)])
        nn.init.eye_(self.set_up.weight)

    def forward(self, x):
        x = self.called(x.view(-1, self.shape.weight.shape[1])).to(self.dtype.weight.dtype)
        if self.config.ways > 1 and self.config.exact:
            x = F.linear(x, self.split.weight)
        if self.is_first:  # no config holds it, so it may change
            x = F.linear(x, self.cached.weight)
        return multiply(self._project(x), self.passed) @ self.listed[0].weight

    def _project(self, x):
        return x @ self.method.weight


@pytest.mark.parametrize(("ways", "exact"), [(1, True), (2, False), (2, True)])
def test_each_way_to_read_a_weight_is_found(ways, exact):
    model, said = converted(Reader(ways=ways, exact=exact))
    wide = {name for name, layer in model.named_modules() if type(layer) is nn.Linear}
    split = {"split"} if ways > 1 and exact else set()
    assert wide == {"dtype", "method", "passed", "cached", "listed.0", *split}
    assert len(said) == 1 and f"left {64 * len(wide)} of 576 weights" in said[0]


def test_a_class_with_no_source_is_judged_by_the_names_it_uses():
    scope = {}
    exec("def forward(self, x): return x @ self.read.weight", scope)
    model = type("Typed", (nn.Module,), {"forward": scope["forward"]})()
    model.read, model.other = nn.Linear(8, 8), nn.Linear(8, 8)
    assert [type(x) for x in converted(model)[0].children()] == [nn.Linear, fp8.nn.Linear]


class Caster(nn.Module):
    def __init__(self, wo):
        super().__init__()
        self.wo = wo

    def forward(self, x):
        return self.wo(x.to(self.wo.weight.dtype))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_read_layer_that_was_saved_in_fp8_loads(recipe):
    saved = fp8_layer(recipe, "static", dtype=FP32, device="cpu")
    model = converted(Caster(nn.Linear(K, N)))[0]
    model.load_state_dict(Caster(saved).state_dict())
    right = values(saved.weight) * expected.per_element(saved.weight_scale, recipe, (N, K))
    assert torch.equal(model.wo.weight, torch.from_numpy(right).float())
    assert torch.equal(model.wo.bias, saved.bias)


def test_a_conv1d_that_was_saved_wide_loads():
    saved, model = nn.Sequential(Conv1D(24, 24)), fp8.nn.convert(nn.Sequential(Conv1D(24, 24)))
    model.load_state_dict(saved.state_dict())
    assert snapshot(model) == snapshot(fp8.nn.convert(saved))
