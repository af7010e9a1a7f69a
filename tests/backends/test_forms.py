"""The forms of GEMM that only Ascend's tables offer."""

import dataclasses
from unittest import mock

import pytest
import torch

import torch_fp8_ascend as fp8
from tests import forms
from tests.compiling import run_compiled
from tests.devices import set_target
from tests.inputs import BF16, E4M3, E5M2, MX, block_call, gemm_inputs, randn
from torch_fp8_ascend.backends.ascend.target import ascend_910b, ascend_950
from torch_fp8_ascend.runtime import gemm_check, gemm_execution, launch_cache
from torch_fp8_ascend.runtime.paths import every_gemm_path
from torch_fp8_ascend.runtime.settings import settings
from torch_fp8_ascend.scaling.call import bind_v2
from torch_fp8_ascend.scaling.describe import describe
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import WrongResult, assert_matches

pytestmark = pytest.mark.no_cuda
CHIPS = {"950": ascend_950(2), "910B": ascend_910b(2)}


@pytest.fixture
def target(monkeypatch, chip):
    return set_target(monkeypatch, CHIPS[chip], self_check=False)


@forms.each_form
def test_every_form(monkeypatch, target, chip, form, gemms):
    forms.check(monkeypatch, form, gemms)


@pytest.mark.parametrize("chip", ["950", "910B"])
@forms.each_extreme
def test_scales_too_extreme_to_fold(monkeypatch, target, extreme):
    forms.check_extreme(monkeypatch, *extreme)


@pytest.mark.parametrize("chip", ["950"])
@pytest.mark.parametrize("recipe", ["1x32", "1x128"])
@pytest.mark.parametrize(("size", "redone"), [(0.0, False), (1e-20, False), (1e-35, True)])
def test_only_rare_data_is_redone(monkeypatch, target, recipe, size, redone):
    forms.hold_to(monkeypatch, "unpacked")
    x, label = randn(130, 256), [3 if recipe == "1x32" else 4]
    x[5] *= size
    (a, scale_a), (w, scale_w) = fp8.quantize(x, recipe), fp8.quantize(randn(8, 256), recipe, E5M2)
    scale_w = scale_w.transpose(0, 1) if recipe == "1x32" else scale_w
    with mock.patch.object(gemm_execution, "launch_all", wraps=launch_cache.launch_all) as spy:
        scales = [scale_a], label, [], [scale_w], label, []
        torch._scaled_mm_v2(a, w.t(), *scales, None, BF16, [], True)
    redo = spy.call_args.args[-1][-1].arguments
    assert (bool(redo["flags_a"].cpu().any()), bool(redo["flags_b"].cpu().any())) == (redone, False)


@pytest.mark.parametrize("chip", ["950"])
@pytest.mark.parametrize("lost", [None, -2, -1], ids=["sound", "product", "redo"])
def test_the_self_check_tries_both_gemms(monkeypatch, target, lost):
    call = bind_v2(*block_call(2, (130, 16, 48), MX), None, BF16)
    request = gemm_execution.lay_out(call, describe(call))[1]
    path = next(x for x in every_gemm_path(target, request, settings()) if "unpacked" in x.name)
    tile = dataclasses.replace(path.config.tile, m=32, n=128, k=64)  # for a short test
    path = dataclasses.replace(path, config=dataclasses.replace(path.config, tile=tile))

    def without_one(target, path, device, launches):
        launches[-1].arguments["out"].zero_()
        kept = [x for x in launches if lost is None or x is not launches[lost]]
        launch_cache.launch_all(target, path, device, kept)

    monkeypatch.setattr(gemm_execution, "launch_all", without_one)
    check = gemm_check.eager_check(target, call.a.device, request, path)
    if lost is None:
        return check.run()
    with pytest.raises(WrongResult):
        check.run()


@pytest.mark.parametrize("chip", ["950"])
def test_a_compiled_graph_leaves_unpacking_to_the_eager_op(monkeypatch, target):
    forms.hold_to(monkeypatch, "unpacked")
    call = *gemm_inputs(130, 24, 48, (E5M2, E4M3)), None, None, BF16
    with fp8.record() as notes, torch._inductor.config.patch(force_disable_caches=True):
        result = run_compiled(lambda *x: torch._scaled_mm(*x).neg(), *call)[0]
    assert_matches(-result, oracle.scaled_mm(*call))
    assert notes and all("unpacked" in note.reason for note in notes)
