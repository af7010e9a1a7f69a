"""On a chip that computes wrongly, results stay right."""

import os
import random
from unittest import mock

import numpy as np
import pytest
import torch

import torch_fp8_ascend as fp8
from tests import recipes
from tests.comparing import assert_same_bits
from tests.compiling import count_launches
from tests.devices import DEVICE, launches, set_target
from tests.inputs import (
    BF16,
    CUBES_ORDER,
    DEEPSEEK,
    E4M3,
    E5M2,
    FP4,
    FP16,
    FP32,
    MX,
    NV,
    PAIRS,
    block_call,
    gemm_inputs,
    grouped_call,
    randn,
    scale,
)
from tests.runtime.watching import each_mode, run
from torch_fp8_ascend.runtime import environment, gemm_execution, verdicts
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.formats import assert_matches, values
from torch_fp8_ascend.testing.gemms import Gemms
from torch_fp8_ascend.testing.mixtures import Mixtures
from torch_fp8_ascend.testing.mlps import Mlps

pytestmark = pytest.mark.usefixtures("restart", "small_chip")
on_double = pytest.mark.double


def plain_call(m=5, dtypes=PAIRS[0], out_dtype=BF16):
    return *gemm_inputs(m, 48, 80, dtypes), randn(48), None, out_dtype


def healthy_calls():
    v1, v2, grouped = torch._scaled_mm, torch._scaled_mm_v2, torch._scaled_grouped_mm
    rows = ("rowwise",) * 2
    yield v1, *gemm_inputs(40, 45, 77, PAIRS[3], ("mn_major",) * 2), randn(45), scale(), E4M3
    yield v1, *gemm_inputs(24, 48, 80, PAIRS[1])[:2], scale(), scale(), None, None, FP16
    yield v1, *gemm_inputs(2, 16, 8192), None, None, FP32
    yield v1, *block_call(1, (5, 140, 160), DEEPSEEK[::-1]), randn(140), scale(), E5M2
    yield v2, *block_call(2, (5, 48, 160), MX, "swizzled"), None, FP32
    yield v2, *block_call(2, (5, 48, 128), MX, "pairs"), None, BF16
    yield v1, *block_call(1, (5, 48, 64), NV, "swizzled", (FP4, FP4)), None, None, FP32
    yield grouped, *grouped_call(1, "m", (2, 3), (5, 48, 160), DEEPSEEK), randn(2, 48)
    yield grouped, *grouped_call(1, "k", (20, 12), (5, 48, 32), rows)
    yield grouped, *grouped_call(1, "k", (32, 32), (5, 48, 64), MX, "swizzled")
    yield grouped, *grouped_call(1, "n", (20, 12), (5, 32, 64), MX, "swizzled")
    yield grouped, *grouped_call(1, None, (0, 0), (5, 32, 64), rows)
    yield fp8.bf16fp8bf16_fast_gemv, randn(3, 64, dtype=BF16), randn(48, 64, dtype=E4M3), scale(48)
    x = randn(3, 200, dtype=FP16)
    for recipe in ("tensorwise", "rowwise", "1x128", "128x128", "1x32"):
        yield fp8.dequantize, *fp8.quantize(x, recipe, E5M2), BF16
    yield torch.ops.fp8_ascend.weight_only_linear, x, *fp8.quantize(x.float(), "1x32"), None
    yield fp8.quantize_with_transpose, x.bfloat16(), "rowwise"
    yield torch.ops.fp8_ascend.cast, x, scale(), E4M3


@pytest.mark.accelerator
def test_a_healthy_chip_passes_every_check(monkeypatch):
    monkeypatch.setenv("TORCH_FP8_ASCEND_STRICT", "1")
    for op, *call in healthy_calls():
        op(*call)
    found = verdicts.store(randn().device).entries
    assert len(found) > 25 and set(found.values()) == {verdicts.PASSED}


@on_double
@each_mode
@pytest.mark.parametrize(
    ("fault", "m", "out_dtype", "cure", "why"),
    [
        ("fp8-dot", 5, BF16, "widened", "elements are wrong"),
        ("large-tile", 130, BF16, "a smaller tile", "elements are wrong"),
        ("no-fp8-kernels", 5, FP32, "bytes", "does not support FP8 types"),
    ],
)
def test_a_faulty_path_gives_way(faults, mode, fault, m, out_dtype, cure, why):
    faults.add(fault)
    call = plain_call(m, out_dtype=out_dtype)
    result, note, (warning,) = run(mode, torch._scaled_mm, *call)
    assert_matches(result, oracle.scaled_mm(*call))
    assert cure in note.reason and why in note.reason and why in warning
    assert note.path == {"eager": "triton", "compiled": "template"}[mode]


@on_double
@each_mode
def test_b_read_in_the_format_of_a(monkeypatch, mode):
    set_target(monkeypatch, mixed_dot=True)
    call = plain_call(dtypes=PAIRS[1])
    result, note, (_,) = run(mode, torch._scaled_mm, *call)
    assert_matches(result, oracle.scaled_mm(*call))
    assert "widened, because" in note.reason


@on_double
@each_mode
@pytest.mark.parametrize("dropped", [False, True])
def test_dot_scaled_is_used_only_once_it_is_cleared(faults, mode, dropped):
    faults.update(["dot-scaled"] * dropped)
    call = *block_call(2, (5, 48, 128), MX, data=CUBES_ORDER), None, FP32
    result, note, said = run(mode, torch._scaled_mm_v2, *call)
    assert_matches(result, oracle.scaled_mm_v2(*call))
    assert (len(said), note.tile.endswith("x32")) == (dropped, dropped)


@on_double
@pytest.mark.parametrize(
    ("fault", "recipe", "cure"),
    [
        ("fp8-dot", "128x128", "upcast"),
        ("large-tile", "rowwise", "smallest tiles"),
        ("dot-scaled", "1x32", "cheapest tiles"),
        ("no-fp8-kernels", "128x128", "emulated"),
    ],
)
def test_a_faulty_path_of_a_mixture_gives_way(faults, fault, recipe, cure):
    faults.add(fault)
    mixture = Mixtures(
        130, 1, 1, 128, 128, recipe, styles=(Style("columns"),) * 2, routing="random"
    )
    case = mixture.draw(random.Random(1)).on("npu")
    result, note, (warning,) = run("eager", case.op, *case.args)
    case.check([result])
    assert note.path == "triton" and cure in note.reason and "a mixture of experts" in warning


@on_double
@pytest.mark.parametrize("fault", [None, "large-tile"])
def test_the_gemms_of_a_mixtures_gradient_are_checked(faults, restart, fault):
    mixture = Mixtures(4, 1, 2, 64, 32, "rowwise", activations="weight_only", routing="random")
    call = randn(4, 64, dtype=BF16), *mixture.draw(random.Random(1)).on("npu").args
    faults.add(fault)
    results, note, warned = run("eager", torch.ops.fp8_ascend.fused_experts_backward, *call)
    assert (note.path, len(warned)) == (("torch", 1) if fault else ("triton", 0))
    assert all("the experts' GEMM in fp32" in x for x in warned)
    faults.clear()
    with mock.patch.dict(os.environ, TORCH_FP8_ASCEND_FORCE="torch"):
        right = torch.ops.fp8_ascend.fused_experts_backward(*call)
    torch.testing.assert_close(results, right)


@on_double
@pytest.mark.parametrize(("fault", "is_fused"), [(None, True), ("fp8-dot", False)])
def test_a_fused_layer_is_checked_and_gives_way_to_its_parts(faults, fault, is_fused):
    faults.update([fault] * bool(fault))
    probe = Mlps(Gemms(20, 256, 256, ("1x128", "128x128")), True, "1x128")
    case = probe.draw(random.Random(1)).on("npu")
    with fp8.record() as notes:
        results, _, said = run("compiled", case.op, *case.args)
    assert any("gate and up" in note.reason for note in notes) == is_fused
    assert any("a compiled layer on npu:0 uses unfused" in x for x in said) != is_fused
    stored = verdicts.store(results[0].device).entries
    assert {x == verdicts.PASSED for key, x in stored.items() if key.startswith("layer")} == {
        is_fused
    }
    if is_fused:
        probe.check(case, results)


@on_double
def test_the_other_compiled_casts_and_a_grouped_template_pass_their_checks(monkeypatch):
    def layers(x, stack, of_stack, offs):
        squares = fp8.quantize(x.relu(), "128x128")
        data, scales = fp8.quantize(x.relu(), "1x32")
        pairs = (recipes.multiply(y, True) for y in (x, x.t()))
        both = [
            recipes.linear((a.contiguous(), s), a[:16].contiguous(), s[:16].t()) for a, s in pairs
        ]
        return *squares, *both, torch._scaled_grouped_mm(data, stack.mT, scales, of_stack, offs)

    monkeypatch.setenv("TORCH_FP8_ASCEND_STRICT", "1")
    monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", "triton")  # or an MX stack has no template
    stack, scales = fp8.quantize(randn(2, 32, 96), "1x32")
    offs = torch.tensor([5, 38], dtype=torch.int32).npu()
    run("compiled", layers, randn(40, 96), stack, scales.transpose(1, 2), offs)
    checked = " ".join(key for key in verdicts.store(offs.device).entries if "template" in key)
    assert all(x in checked for x in ("128x128", "'1x32'", "quantize_with_transpose", "form=m"))


@on_double
def test_a_check_shares_no_layout_code_with_its_answer(monkeypatch):
    stock = gemm_execution.vector
    monkeypatch.setattr(gemm_execution, "vector", lambda x: stock(x).flatten().flip(0))
    monkeypatch.setenv("TORCH_FP8_ASCEND_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"failed its self-check.*elements are wrong"):
        torch._scaled_mm(*plain_call())


@on_double
def test_a_fault_in_inductors_binary_alone(faults):
    def layer(x, *weights):
        return recipes.linear(fp8.quantize(x, "rowwise"), *weights)

    faults.add("template")
    for m in (5, 20):
        call = randn(m, 64), randn(48, 64, dtype=E4M3), scale(1, 48)
        result, note, _ = run("compiled", layer, *call)
        assert_same_bits(result, layer(*call))
        assert note.path == "triton"


@pytest.mark.accelerator
@pytest.mark.parametrize(("m", "count"), [(1, 1), (20, 2)])
@pytest.mark.parametrize("recipe", ["tensorwise", "1x128"])
def test_healthy_fusions_pass_and_their_checks_stay_out_of_sight(monkeypatch, recipe, m, count):
    def layer(x, w, w_scale):
        data, scales = fp8.quantize(x, recipe)
        return torch._scaled_mm(data, w.t(), scales, w_scale.t(), out_dtype=BF16)

    monkeypatch.setenv("TORCH_FP8_ASCEND_STRICT", "1")
    call = randn(m, 256), randn(48, 256, dtype=E4M3), scale(1, 1 if recipe == "tensorwise" else 2)
    with fp8.record() as notes:
        result, launched = count_launches(layer, *call)
    torch.testing.assert_close(values(result), values(layer(*call)), rtol=2**-7, atol=1e-3)
    assert launched == count and [note.path for note in notes] == ["fusion", "template"]
    assert sum(key.startswith("template") for key in verdicts.store(result.device).entries) == count


@on_double
@pytest.mark.parametrize(
    ("fault", "path"), [("cast", "triton"), ("division", "torch"), ("no-kernels", "torch")]
)
def test_casts_and_division(faults, fault, path):
    faults.add(fault)
    x = randn(7, 100, dtype=BF16)
    (data, scales), note, (_,) = run("eager", fp8.quantize, x, "rowwise")
    for got, right in zip((data, scales), oracle.quantize(x, "rowwise", E4M3), strict=True):
        np.testing.assert_array_equal(values(got), right)
    assert note.path == path and "because" in note.reason


@on_double
def test_a_users_own_cast_compiles_where_triton_refuses_fp8(faults):
    def layer(x, *weights):
        return recipes.linear(recipes.multiply(x, True), *weights)

    faults.add("no-fp8-kernels")
    call = randn(5, 64), randn(48, 64, dtype=E4M3), scale(1, 48)
    assert_same_bits(run("compiled", layer, *call)[0], layer(*call))


@on_double
def test_with_no_kernel_at_all(faults):
    faults.update(["no-kernels", "vendor"])
    result, note, (_,) = run("eager", torch._scaled_mm, *(call := plain_call()))
    assert_matches(result, oracle.scaled_mm(*call))
    assert note.path == "torch"


@on_double
@each_mode
def test_strict_raises_even_on_a_saved_verdict(monkeypatch, restart, faults, mode):
    faults.add("fp8-dot")
    monkeypatch.setenv("TORCH_FP8_ASCEND_STRICT", "1")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"failed its self-check.*STRICT"):
            run(mode, torch._scaled_mm, *plain_call())
        faults.clear()
        restart()


@pytest.mark.accelerator
def test_a_verdict_is_kept_until_a_version_changes(monkeypatch, restart):
    def launched(m):
        with launches() as kernels:
            torch._scaled_mm(*plain_call(m))
        return len(kernels)

    assert (launched(5), launched(5), launched(9)) == (2, 1, 1)
    restart()
    assert launched(5) == 1
    restart()
    monkeypatch.setattr(environment, "installed", lambda name: "99")
    assert launched(5) == 2


@pytest.mark.npu
def test_a_verdict_holds_for_one_compiler_and_its_settings(monkeypatch, tmp_path):
    scopes = [environment.versions(torch.device(DEVICE, 0))]
    (tmp_path / "bishengir-compile").touch(0o755)
    for name, value in (("PATH", str(tmp_path)), ("TRITON_ALL_BLOCKS_PARALLEL", "1")):
        monkeypatch.setenv(name, value)
        scopes.append(environment.versions(torch.device(DEVICE, 0)))
    assert scopes[0] != scopes[1] != scopes[2]


@pytest.mark.host
def test_a_kernel_that_stops_the_device_takes_the_blame_alone(monkeypatch):
    def stop():  # from then on, ops are dropped
        monkeypatch.setattr(torch, "full", lambda size, _, **options: -torch.ones(size, **options))
        raise RuntimeError("the launch failed")

    device = torch.empty(0, device=DEVICE).device
    with pytest.raises(RuntimeError, match=r"the launch failed.*Start the program again"):
        verdicts.verdict(device, verdicts.Check("guilty", stop))
    with pytest.raises(RuntimeError, match="after an earlier error"):
        verdicts.verdict(device, verdicts.Check("innocent", lambda: None))
    assert list(verdicts.store(device).entries) == ["guilty"]


@on_double
def test_inductor_never_serves_code_from_other_verdicts(monkeypatch, tmp_path, restart, faults):
    call = plain_call()
    run("compiled", torch._scaled_mm, *call)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    restart()
    faults.add("fp8-dot")
    assert_matches(run("compiled", torch._scaled_mm, *call)[0], oracle.scaled_mm(*call))


@pytest.mark.accelerator
def test_capture_through_an_unchecked_path_asks_for_a_warm_up(monkeypatch):
    backend, call = torch.get_device_module(DEVICE), plain_call()
    with monkeypatch.context() as capturing, launches() as kernels:
        capturing.setattr(backend, "is_current_stream_capturing", lambda: True)
        with pytest.raises(RuntimeError, match="make one warm-up call"):
            torch._scaled_mm(*call)
    assert not kernels
    torch._scaled_mm(*call)
    monkeypatch.setattr(backend, "is_current_stream_capturing", lambda: True)
    assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))


@pytest.mark.npu
def test_a_real_capture_asks_for_a_warm_up_and_then_works():
    call, graph = plain_call(), torch.npu.NPUGraph()
    with (
        pytest.raises(RuntimeError, match="one warm-up call"),
        torch.npu.graph(torch.npu.NPUGraph()),
    ):
        torch._scaled_mm(*call)
    torch._scaled_mm(*call)
    with torch.npu.graph(graph):
        result = torch._scaled_mm(*call)
    graph.replay()
    assert_matches(result, oracle.scaled_mm(*call))


@on_double
@pytest.mark.parametrize(
    ("mode", "fault", "why", "path"),
    [
        ("eager", "full-disk", "No space left", "triton"),
        ("eager", "no-pybind11", "pybind11", "triton"),
        ("compiled", "full-disk", "No space left", "template"),
    ],
)
def test_a_fault_of_the_machine_ends_with_the_process(restart, faults, mode, fault, why, path):
    faults.add(fault)
    result, note, said = run(mode, torch._scaled_mm, *(call := plain_call()))
    assert_matches(result, oracle.scaled_mm(*call))
    assert note.path == "vendor" and why in said[0]
    faults.clear()
    restart()
    assert not verdicts.stored_failures(result.device)
    _, note, said = run(mode, torch._scaled_mm, *call)
    assert (note.path, said) == (path, []) and "because" not in note.reason


@on_double
def test_once_failures_are_cleared_compiled_code_takes_the_fast_path(restart, faults):
    faults.add("fp8-dot")
    result, note, _ = run("compiled", torch._scaled_mm, *(call := plain_call()))
    assert "because" in note.reason
    faults.clear()
    verdicts.clear(result.device)
    restart()
    _, note, said = run("compiled", torch._scaled_mm, *call)
    assert (note.path, said) == ("template", []) and "because" not in note.reason


@pytest.mark.accelerator
def test_a_check_ignores_the_callers_state(monkeypatch):
    monkeypatch.setenv("TORCH_FP8_ASCEND_STRICT", "1")
    call, state = plain_call(), torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        result = torch._scaled_mm(*call)
    assert_matches(result, oracle.scaled_mm(*call))
    assert torch.equal(state, torch.get_rng_state())
