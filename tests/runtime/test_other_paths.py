"""The later paths pass the op tests too: the vendor's kernel, bytes, and plain torch ops."""

import numpy as np
import pytest
import torch

import torch_fp8_ascend as fp8
from tests import recipes
from tests.comparing import assert_same_bits
from tests.compiling import compiled, count_launches
from tests.devices import DEVICE, ON_DOUBLE, launches, set_target
from tests.inputs import (
    BF16,
    DEEPSEEK,
    E4M3,
    E5M2,
    FP4,
    FP16,
    FP32,
    MX,
    PAIRS,
    block_call,
    full,
    gemm_inputs,
    randn,
    scale,
)
from tests.opinfos import op_db
from tests.processes import output_of
from torch_fp8_ascend.backends.ascend.target import ascend_910b
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, rounded, values

RECIPES = "tensorwise", "rowwise", "1x128", "128x128", "1x32"


@pytest.fixture(params=["bytes", "torch"])
def path(request, monkeypatch):
    """On the double, as a 910B: neither kernels nor torch_npu's ops may touch an FP8 type."""
    monkeypatch.setenv("TORCH_FP8_ASCEND_FORCE", request.param)
    if ON_DOUBLE:
        request.getfixturevalue("faults").update(["no-fp8-kernels", "no-fp8-ops"])
        set_target(monkeypatch, ascend_910b(20))
    return {"bytes": "triton", "torch": "torch"}[request.param]


def samples(op):
    return [((x.input, *x.args), x.kwargs) for x in op.sample_inputs(DEVICE, E4M3)]


@pytest.mark.parametrize("op", op_db, ids=lambda op: op.name)
def test_the_opinfos(op, path):
    # Interpreted kernels are slow, so the two rigs share these between them.
    share = slice(int(ON_DOUBLE), None, 2) if path == "triton" and DEVICE != "cuda" else slice(None)
    for args, kwargs in samples(op)[share]:
        with fp8.record() as notes:
            assert_matches(op.op(*args, **kwargs), op.ref(*args, **kwargs))
        assert notes[0].path == path or notes[0].reason == "a size is 0"


@pytest.mark.parametrize("dtypes", PAIRS)
def test_every_code_decodes_exactly(path, dtypes):
    codes = torch.arange(256, dtype=torch.uint8).to(DEVICE)
    a, b = codes.view(dtypes[0])[:, None], codes.view(dtypes[1])[None, :]
    result = torch._scaled_mm(a, b, full((), 0.5), full((), 4), out_dtype=FP32)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(values(result), values(a) * values(b) * 2)
    for wide in (BF16, FP16):
        result = torch.ops.fp8_ascend.weight_only_linear(
            full((1, 1), 1, wide), a, full((), 1), None
        )
        np.testing.assert_array_equal(values(result), values(a).T)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_bf16_and_its_neighbours_encode_exactly(path, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = torch.stack([every, every + 1, every + 0xFFFF]).view(FP32)
    x = torch.where(x.isnan(), torch.nan, x).to(DEVICE)
    result = torch.ops.fp8_ascend.cast(x, full((), 1), dtype)
    right = rounded(values(x), dtype)
    np.testing.assert_array_equal(values(result), right)
    assert (np.signbit(values(result)) == np.signbit(right))[right == 0].all()


@pytest.mark.parametrize("recipe", RECIPES)
def test_quantisation(path, recipe):
    x = randn(130, 150, dtype=BF16) * scale(130, 1).bfloat16()
    with fp8.record() as notes:
        quantized = fp8.quantize_with_transpose(x, recipe, E5M2)
        back = fp8.dequantize(*quantized[:2], FP32)
    for source, data in ((x.t(), quantized[2]), (x, quantized[0])):
        right, grid = oracle.quantize(source, recipe, E5M2)
        grid = oracle.per_element(grid, recipe, source.shape)
        np.testing.assert_array_equal(values(data), right)
    np.testing.assert_array_equal(values(back), rounded(right * grid, FP32))
    assert {note.path for note in notes} == {path}


@pytest.mark.parametrize(("m", "count"), [(4, 1), (40, 2)])
def test_compiled_with_no_fp8_type(path, m, count):
    def layer(x, *weights):
        return recipes.linear(fp8.quantize(x, "rowwise"), *weights).relu()

    def narrow_output(a, b, *scales):
        return torch._scaled_mm(a, b, *scales)

    call = randn(m, 80), randn(48, 80, dtype=E4M3), scale(1, 48)
    result, launched = count_launches(layer, *call)
    assert_same_bits(result, layer(*call))
    assert launched == (3 if path == "torch" else count if ON_DOUBLE else 2)
    call = gemm_inputs(m, 48, 80, layouts=("strided", "mn_major"))
    assert_matches(compiled(narrow_output)(*call), oracle.scaled_mm(*call))


@pytest.mark.host
def test_a_910b_is_recognised_and_checks_itself(tmp_path):
    script = """
        import torch, torch_fp8_ascend as fp8
        with fp8.record() as notes:
            a, s = fp8.quantize(torch.full((4, 32), 3.0).npu(), "tensorwise")
            out = fp8.dequantize(torch._scaled_mm(a, a.t(), s, s), s / s, torch.float32)
        print(out.unique().item(), {note.reason.split("for ")[1] for note in notes})
    """
    variables = {"NPU_DOUBLE_SOC": "Ascend910B4", "TORCH_FP8_ASCEND_STRICT": "1"}
    assert output_of(script, tmp_path, **variables) == "288.0 {'Ascend 910B, bytes'}"


@pytest.mark.npu
@pytest.mark.parametrize("op", op_db[:2], ids=lambda op: op.name)
def test_the_vendors_kernel_takes_what_it_supports(monkeypatch, op):
    monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", "vendor")
    taken = set()
    for args, kwargs in samples(op):
        with fp8.record() as notes:
            assert_matches(op.op(*args, **kwargs), op.ref(*args, **kwargs))
        taken |= {notes[0].recipe} if notes[0].path == "vendor" else set()
        assert notes[0].path != "triton" or "does not take this call" in notes[0].reason
    assert taken >= {"tensorwise", "rowwise", "tensorwise by rowwise", "1x128 by 128x128", "1x32"}


@pytest.mark.npu
def test_the_vendor_takes_a_lone_row_that_was_a_column_and_e5m2_on_both_sides(monkeypatch):
    monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", "vendor")
    a, *rest = block_call(1, (1, 128, 256), DEEPSEEK, dtypes=(E5M2, E5M2))
    call = a.view(256, 1).t(), *rest, None, None, BF16
    with fp8.record() as notes:
        assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))
    assert notes[0].path == "vendor"


def routed_calls():
    def rowwise(m, dtypes=PAIRS[0], bias=None, out_dtype=BF16):
        return *gemm_inputs(m, 32, 64, dtypes), bias, None, out_dtype

    yield "vendor", rowwise(512, bias=randn(32, dtype=BF16))
    yield "vendor", (*block_call(1, (512, 128, 256), DEEPSEEK), None, None, FP32)
    yield "vendor", (*block_call(1, (512, 32, 64), MX, "pairs"), None, None, FP16)
    yield "vendor", (*block_call(1, (512, 32, 96), MX, "swizzled", PAIRS[3]), None, None, FP16)
    yield "vendor", (*block_call(1, (512, 32, 64), MX, "swizzled", (FP4, FP4)), None, None, FP32)
    yield "vendor", rowwise(512, PAIRS[2], bias=randn(32))
    yield "triton", rowwise(511, PAIRS[2])
    yield "triton", rowwise(511)
    yield "triton", rowwise(512, out_dtype=E4M3)
    yield "triton", rowwise(512, PAIRS[3])


@pytest.mark.npu
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_untuned_the_vendor_gets_large_gemms_that_it_served_or_that_ours_are_slow_at(
    monkeypatch, mode
):
    def run_all(calls):
        return [torch._scaled_mm(*call) for call in calls]

    paths, calls = zip(*routed_calls(), strict=True)
    for backend, ours in (("auto", paths.count("triton")), ("triton", len(paths))):
        monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", backend)
        with fp8.record() as notes, launches() as kernels:
            results = (run_all if mode == "eager" else compiled(run_all))(calls)
        for result, call in zip(results, calls, strict=True):
            assert_matches(result, oracle.scaled_mm(*call))
        assert len(kernels) == ours == len(paths) - sum(x.path == "vendor" for x in notes)


@pytest.mark.double
def test_the_vendors_kernel_must_earn_trust_too(monkeypatch, restart, faults):
    set_target(monkeypatch, cores=2)
    faults.add("vendor")
    call = *gemm_inputs(512, 32, 64), None, None, BF16
    with pytest.warns(match="vendor failed its self-check"):
        assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))


@pytest.mark.double
def test_the_double_refuses_as_cann_does():
    fp8.disable("npu")
    a, b, *rowwise = gemm_inputs(16, 32, 64)
    with pytest.raises(RuntimeError, match="bias must be"):
        torch._scaled_mm(a, b, *rowwise, randn(32, dtype=BF16), out_dtype=BF16)
    with pytest.raises(RuntimeError, match=r"transpose are not same|groupSize"):
        torch._scaled_mm(*gemm_inputs(16, 32, 64, PAIRS[2]), out_dtype=BF16)
    stock = torch._scaled_mm(a, b, *rowwise, out_dtype=BF16)
    assert_matches(stock, oracle.scaled_mm(a, b, *rowwise, out_dtype=BF16))


def test_a_misspelt_setting_is_refused(monkeypatch):
    monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", "cann")
    with pytest.raises(ValueError, match="BACKEND must be auto, triton or vendor, but got 'cann'"):
        torch._scaled_mm(*gemm_inputs(16, 32, 64))
