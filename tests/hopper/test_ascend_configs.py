"""Silicon runs what an NPU gets: Ascend's loops, parts and switches, and its tiles where they fit."""

import dataclasses

import pytest
import torch

import torch_fp8_ascend as fp8
from tests import forms
from tests.devices import DEVICE, launches, set_target
from tests.hopper.posing import CHIPS, on_hopper
from tests.inputs import CUBES_ORDER, DEEPSEEK, E4M3, E5M2, FP32, MX, block_call, rng
from tests.opinfos import op_db
from tests.planning import plans
from torch_fp8_ascend.cli import main
from torch_fp8_ascend.diagnostics.stress import ragged
from torch_fp8_ascend.diagnostics.stress.common import Counts
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches
from torch_fp8_ascend.testing.mixtures import OVERFLOWING_GAIN, Mixtures

each_chip = pytest.mark.parametrize("chip", CHIPS)


@pytest.fixture
def posing(monkeypatch, chip):
    monkeypatch.setenv("TORCH_FP8_ASCEND_STRICT", "1")
    set_target(monkeypatch, on_hopper(chip))


@pytest.mark.host
@each_chip
@pytest.mark.parametrize("call", [{}, {"b": E5M2}, {"recipes": DEEPSEEK}, {"recipes": MX}])
def test_a_config_changes_only_where_its_tile_does_not_fit(chip, call):
    pairs = list(
        zip(plans(CHIPS[chip], 4096, **call), plans(on_hopper(chip), 4096, **call), strict=True)
    )
    for real, posed in pairs:
        assert posed == dataclasses.replace(
            real, tile=dataclasses.replace(real.tile, k=posed.tile.k)
        )
    assert any(real == posed for real, posed in pairs)


@pytest.mark.cuda
@each_chip
@pytest.mark.parametrize("part", range(len(ragged.parts(Counts()))))
def test_every_tile_quantiser_and_template(posing, capsys, part):
    code = main(["stress", f"--device={DEVICE}", "--jobs=0", "--only", f"ragged:{part}"])
    assert code == 0, capsys.readouterr().out


@pytest.mark.cuda
@each_chip
@pytest.mark.parametrize("op", op_db[1::2], ids=lambda op: op.name)
@pytest.mark.parametrize("share", range(4))
def test_the_opinfos(posing, monkeypatch, op, share):
    """Ascend's loops never promote, since its accumulator is fp32."""
    stock = oracle.sums_on
    monkeypatch.setattr(oracle, "sums_on", lambda *call, fast=None: stock(*call[:3], fast=True))
    for sample in list(op.sample_inputs(DEVICE, E4M3))[share::4]:
        args = sample.input, *sample.args
        assert_matches(op.op(*args, **sample.kwargs), op.ref(*args, **sample.kwargs))


@pytest.mark.cuda
@forms.each_form
def test_every_form(posing, monkeypatch, chip, form, gemms):
    # Hopper's `dot_scaled` folds the scales into bf16, which cannot hold a probe's, at e8m0's ends.
    forms.check(monkeypatch, form, gemms, ("codes", "coarse" if "UB" in form else "probe"))


@pytest.mark.cuda
@each_chip
@forms.each_extreme
def test_scales_too_extreme_to_fold(posing, monkeypatch, extreme):
    forms.check_extreme(monkeypatch, *extreme)


@pytest.mark.cuda
@pytest.mark.parametrize("chip", ["950"])
def test_the_950s_native_mx(posing):
    call = *block_call(2, (40, 140, 576), MX, data=CUBES_ORDER), None, FP32
    with fp8.record() as notes:
        assert_matches(torch._scaled_mm_v2(*call), oracle.scaled_mm_v2(*call))
    assert "dot_scaled" in notes[0].reason


@pytest.mark.cuda
@each_chip
@pytest.mark.parametrize("activations", ["dynamic", "static", "weight_only"])
@pytest.mark.parametrize("recipe", ["rowwise", "128x128", "1x32"])
def test_the_experts(posing, recipe, activations):
    """With so many tokens, a launch of its own counts the ids."""
    for tokens in 5, 1100:
        mixture = Mixtures(tokens, 4, 33, 200, 168, recipe, activations=activations, folded=True)
        case = mixture.draw(rng(), "coarse").on(DEVICE)
        with launches() as kernels:
            case.check(case())
        assert ("count_kernel" in kernels) == (tokens > 5)


@pytest.mark.cuda
@pytest.mark.parametrize("chip", ["910B"])
@pytest.mark.parametrize("recipe", ["128x128", "1x32"])
@pytest.mark.parametrize("gain", [0, OVERFLOWING_GAIN], ids=["kept", "redone"])
def test_folded_experts(posing, monkeypatch, recipe, gain):
    set_target(monkeypatch, tiles=forms.preferring_prefill_tile(0))
    mixture = Mixtures(300, 2, 3, 200, 168, recipe, "silu", "weight_only", folded=True, gain=gain)
    case = mixture.draw(rng()).on(DEVICE)
    with launches() as kernels:
        case.check(case())
    assert "find_nan_kernel" in kernels
