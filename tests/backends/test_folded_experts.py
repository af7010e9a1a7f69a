"""A 910B's tall tiles for weight-only experts, and the launches that redo them."""

import dataclasses
import random
from unittest import mock

import pytest
import torch

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits
from tests.devices import DEVICE, launches, set_target
from tests.forms import preferring_prefill_tile
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32
from torch_fp8_ascend.backends.ascend.target import ascend_910b
from torch_fp8_ascend.runtime import experts, launch_cache, verdicts
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.conversions import RECIPES
from torch_fp8_ascend.testing.formats import WrongResult
from torch_fp8_ascend.testing.mixtures import OVERFLOWING_GAIN, Mixtures

pytestmark = pytest.mark.no_cuda
PREFILL = Mixtures(35, 2, 3, 200, 168, activations="weight_only", folded=True)
REDO = ["find_nan_kernel", *["redo_experts_mm_kernel"] * 2, "redo_combine_kernel"]


@pytest.fixture(autouse=True)
def target(monkeypatch):
    return set_target(monkeypatch, ascend_910b(2), tiles=preferring_prefill_tile(0))


def drawn(kind="coarse", **changes):
    return dataclasses.replace(PREFILL, **changes).draw(random.Random(0), kind).on(DEVICE)


def is_redone(case):
    """Makes the call and checks its result."""
    launch_cache.entries.clear()
    with mock.patch.object(experts, "launch_all", wraps=launch_cache.launch_all) as spy:
        case.check(case())
    return bool(spy.call_args.args[-1][-1].arguments["flags"].cpu().any())


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_tile(monkeypatch, recipe, rank):
    set_target(monkeypatch, tiles=preferring_prefill_tile(rank))
    case = drawn(recipe=recipe, styles=(Style("columns" if rank == 1 else "rows"),) * 2)
    with launches() as kernels, fp8.record() as notes:
        case.check(case())
    folds = "x" in recipe
    assert (kernels[4:], "folded" in notes[0].reason) == (REDO * folds, folds)


def test_an_expert_with_more_rows_than_a_tile():
    assert not is_redone(drawn(tokens=259, top_k=1, hidden=136, intermediate=72))


@pytest.mark.parametrize("recipe", ["1x128", "128x128"])
def test_scales_that_round_a_weight(recipe):
    case = drawn("normal", recipe=recipe, dtypes=(BF16, E5M2, BF16, torch.int32))
    assert not is_redone(case)


@pytest.mark.parametrize("recipe", ["128x128", "1x32"])
@pytest.mark.parametrize(("gain", "redone"), [(-120, False), (60, False), (OVERFLOWING_GAIN, True)])
def test_only_an_overflow_is_redone(recipe, gain, redone):
    assert is_redone(drawn(recipe=recipe, gain=gain)) == redone


@pytest.mark.parametrize("act_fn", ["silu", "gelu", "gelu_tanh", "relu"])
def test_no_activation_hides_a_gate_that_overflowed(act_fn):
    """One weight of the gate folds to minus infinity, though its product is of an ordinary size."""
    mixture = dataclasses.replace(PREFILL, hidden=256, recipe="1x128", act_fn=act_fn)
    case = mixture.draw(random.Random(0))
    x, w13, scale = case.args[:3]
    x[:, 128:] = 2.0**-91
    w13[:, :, 128:], w13[:, 0, 128] = 0.0, -4.0
    scale[:, 0, 1] = 2.0**87  # it stays finite itself, so the zeros give no NaN
    assert is_redone(case.on(DEVICE))


def test_a_replay_is_redone_by_its_own_data():
    plain, overflowing = drawn(), drawn(gain=OVERFLOWING_GAIN)
    (before,) = plain()
    with mock.patch.object(experts, "read_mixture", side_effect=AssertionError):
        overflowing.check(overflowing())
        assert_same_bits(plain()[0], before)


def test_a_nan_stays_in_its_own_token():
    case = drawn()
    (clean,), x = case(), case.args[0]
    x[2, 130] = torch.nan
    (out,) = case()
    assert out[2].isnan().all()
    out[2] = clean[2]
    case.check([out])


@pytest.mark.parametrize(
    ("changes", "folds"),
    [
        ({}, True),
        ({"tokens": 24}, False),  # 16 rows for each expert
        ({"dtypes": (FP16, E4M3, FP32, torch.int64)}, False),
        ({"activations": "dynamic"}, False),
    ],
    ids=str,
)
def test_only_a_bf16_prefill_folds(changes, folds):
    with launches() as kernels:
        drawn(hidden=128, intermediate=32, **changes)()
    assert ("find_nan_kernel" in kernels) == folds


@pytest.mark.parametrize("lost", [None, "experts_mm_kernel", "redo_experts_mm_kernel"])
def test_the_self_check_tries_both_loops(monkeypatch, lost):
    checks = []
    monkeypatch.setattr(verdicts, "verdict", lambda _, x: checks.append(x) or verdicts.PASSED)
    set_target(monkeypatch, tiles=preferring_prefill_tile(2))
    drawn(hidden=128, intermediate=32)()

    def without_one(target, path, device, launches):
        for launch in launches:
            if launch.kernel.__name__ == lost:
                launch.arguments["out"].zero_()
            else:
                launch_cache.launch_all(target, path, device, [launch])

    monkeypatch.setattr(experts, "launch_all", without_one)
    if lost is None:
        return checks[0].run()
    with pytest.raises(WrongResult):
        checks[0].run()
