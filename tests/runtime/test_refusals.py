"""A kernel that passes its self-check, and then does not compile at the user's sizes."""

import errno
import subprocess

import pytest
import torch
from triton.compiler.errors import CompilationError

import torch_fp8_ascend as fp8
from tests import recipes
from tests.comparing import assert_same_bits
from tests.compiling import run_compiled
from tests.devices import launches
from tests.inputs import BF16, E4M3, FP32, gemm_inputs, grouped_call, randn, scale
from tests.runtime.watching import each_mode, run
from torch_fp8_ascend.runtime import verdicts
from torch_fp8_ascend.runtime.failures import is_refusal
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values

pytestmark = pytest.mark.usefixtures("restart", "small_chip")
on_double = pytest.mark.double
K = 208  # at which the double's compiler crashes on all but a 16-row tile


@on_double
@each_mode
def test_a_gemm_takes_the_next_path(faults, mode):
    faults.add("k-208")
    call = *gemm_inputs(130, 48, K), randn(48), None, BF16
    result, note, (warning,) = run(mode, torch._scaled_mm, *call)
    assert_matches(result, oracle.scaled_mm(*call))
    assert note.tile.startswith("16x") and note.path in ("triton", "template")
    assert "did not compile at this call's sizes" in warning and "the compiler crashed" in warning
    assert not verdicts.stored_failures(result.device)


@on_double
def test_a_grouped_gemm_does_too_and_another_m_does_not_try_again(faults, monkeypatch):
    faults.add("k-208")
    call = grouped_call(1, "m", (70, 60), (130, 48, K), ("rowwise",) * 2)
    result, note, (_,) = run("eager", torch._scaled_grouped_mm, *call)
    assert_matches(result, oracle.grouped_mm(*call))
    faults.clear()
    call = grouped_call(1, "m", (70, 61), (131, 48, K), ("rowwise",) * 2)
    _, later, said = run("eager", torch._scaled_grouped_mm, *call)
    assert (later.tile, said) == (note.tile, [])


@on_double
def test_a_conversion_does_too(faults):
    faults.add("k-208")
    x = randn(5, K)
    (data, _), note, (warning,) = run("eager", fp8.quantize, x, "rowwise")
    assert (values(data) == oracle.quantize(x, "rowwise", E4M3)[0]).all()
    assert note.path == "torch" and "the compiler crashed" in warning


@on_double
def test_a_fused_quantiser_is_left_to_the_eager_op(faults):
    def layer(x, *weights):
        return recipes.linear(fp8.quantize(x, "rowwise"), *weights)

    faults.add("k-208")
    call = randn(20, K), randn(48, K, dtype=E4M3), scale(1, 48)
    result, _, said = run("compiled", layer, *call)
    assert_same_bits(result, run("eager", layer, *call)[0])
    assert any("a compiled cast on npu:0 uses unfused" in warning for warning in said)


def with_residual(tensors, residual):
    return torch._scaled_mm(*tensors, out_dtype=FP32) + residual


@on_double
def test_an_epilogue_that_does_not_fit_runs_unfused(faults):
    faults.add("epilogue")
    call = gemm_inputs(24, 48, 80), randn(24, 48)
    with pytest.warns(match="uses no epilogue, because .* ub overflow") as caught:
        result, ran = run_compiled(with_residual, *call)
    assert_same_bits(result, with_residual(*call))
    assert ran[-2:] == ["template", "poi"]
    assert sum("fp8_ascend" in str(x.message) for x in caught) == 1


@on_double
@pytest.mark.parametrize(
    ("mode", "fault", "k"),
    [("eager", "k-208", K), ("compiled", "k-208", K), ("compiled", "epilogue", 96)],
)
def test_strict_raises(monkeypatch, faults, mode, fault, k):
    faults.add(fault)
    monkeypatch.setenv("TORCH_FP8_ASCEND_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"did not compile.*\[double\].*STRICT"):
        run(mode, with_residual, gemm_inputs(130, 48, k), randn(130, 48))


@on_double
def test_any_other_error_reaches_the_caller(faults):
    call = gemm_inputs(24, 48, 80)
    torch._scaled_mm(*call)
    faults.add("full-disk")
    with launches(), pytest.raises(OSError, match="No space left"):
        torch._scaled_mm(*gemm_inputs(25, 48, 80))


@pytest.mark.host
@pytest.mark.parametrize(
    ("inner", "is_the_kernels"),
    [
        (subprocess.CalledProcessError(1, "bishengir-compile"), True),
        (subprocess.CalledProcessError(-9, "bishengir-compile"), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (ModuleNotFoundError("No module named 'pybind11'"), False),
    ],
)
def test_a_fault_of_the_machine_is_no_refusal(inner, is_the_kernels):
    """Triton-Ascend wraps whatever a stage raises, and torch_npu passes the text on."""
    error = CompilationError(None, None, "[ConvertLinalgRToBinary] encounters error")
    error.__context__ = inner
    assert is_refusal(error) == is_the_kernels and not is_refusal(inner)
    assert (
        is_refusal(
            RuntimeError(f"No valid triton configs. MLIRCompilationError: {inner!r} {inner}")
        )
        == is_the_kernels
    )
