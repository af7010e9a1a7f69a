"""Releases of torch_npu and Triton-Ascend, and chips, other than the double's own."""

import dataclasses
import importlib
import sys
import types
from unittest import mock

import pytest
import torch
import triton.backends

import torch_fp8_ascend as fp8
from tests import recipes
from tests.comparing import assert_same_bits
from tests.compiling import run_compiled
from tests.devices import launches
from tests.inputs import BF16, E4M3, gemm_inputs, randn, scale
from tests.runtime.watching import run
from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.ascend.target import known_options
from torch_fp8_ascend.runtime import launch_cache, selector
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches

pytestmark = pytest.mark.double


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    """No choice or compiled graph may pass between one stack and another."""

    def forget():
        for cached in (known_options, backends.target_for, selector._select):
            cached.cache_clear()
        launch_cache.entries.clear()

    monkeypatch.setattr(selector, "_warned", set())
    forget()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield
    forget()


@pytest.mark.parametrize("rows", [4, 40])
def test_before_torch_npu_2_13_compiled_code_calls_the_eager_op(monkeypatch, rows):
    def layer(x, *weights):
        return recipes.linear(fp8.quantize(x, "rowwise"), *weights)

    generator = importlib.import_module("torch_npu._inductor.codegen.triton")
    monkeypatch.delattr(generator, "NPUTritonKernel")
    call = randn(rows, 64), randn(48, 64, dtype=E4M3), scale(1, 48)
    with launches() as kernels:
        result, _, (warning,) = run("compiled", layer, *call)
    assert_same_bits(result, layer(*call))
    assert "uses eager op, because fusion needs torch_npu 2.13.0 or later" in warning
    assert not any(name.startswith("triton_tem") for name in kernels)


@pytest.mark.parametrize(
    ("defaults", "wanted"),
    [
        ({"multibuffer": False}, {"multibuffer": True}),
        (
            {"multibuffer": True, "enable_dynamic_cv_pipeline": True},
            {"multibuffer": True, "enable_dynamic_cv_pipeline": False},
        ),
    ],
    ids=["3.2.1", "3.2.2"],
)
def test_the_compiler_gets_our_options_and_none_that_it_lacks(monkeypatch, defaults, wanted):
    import npu_double
    from torch_npu._inductor.runtime import triton_heuristics

    fields = [(name, object, value) for name, value in (defaults | {"num_stages": 1}).items()]
    compiler = types.SimpleNamespace(NPUOptions=dataclasses.make_dataclass("NPUOptions", fields))
    monkeypatch.setitem(sys.modules, "triton.backends.ascend.compiler", compiler)
    monkeypatch.setitem(triton.backends.backends, "ascend", mock.Mock())
    call, wanted = (*gemm_inputs(24, 48, 80), None, None, BF16), wanted | {"num_stages": 2}

    for _first_then_replayed in range(2):
        for op, *args in ((torch._scaled_mm, *call), (fp8.quantize, randn(5, 64), "rowwise")):
            op(*args)
            kernel, arguments, *_ = npu_double.launches[-1]
            options = arguments.keys() - kernel.__code__.co_varnames
            assert {name: arguments[name] for name in options} == wanted

    tuner = triton_heuristics.NPUCachingAutotuner
    with mock.patch.object(tuner, "run", autospec=True, side_effect=tuner.run) as spy:
        assert run_compiled(lambda *x: torch._scaled_mm(*x), *call)[1] == ["template"]
    template = spy.call_args.args[0]
    # The interpreter compiles nothing, so torch_npu's own way to the compiler is taken here.
    template.fn = triton.JITFunction(template.fn.fn)
    with (
        mock.patch.multiple(
            triton_heuristics, ASTSource=mock.Mock(), TritonCompileResultNpu=mock.Mock()
        ),
        mock.patch("triton.compile") as compile_kernel,
    ):
        template._precompile_config(template.configs[0])
    assert compile_kernel.call_args.kwargs["options"].items() >= wanted.items()


def test_a_chip_after_the_950_keeps_the_stock_kernels(monkeypatch):
    import npu_double
    import torch_npu

    call = *gemm_inputs(24, 48, 80), None, None, BF16
    monkeypatch.setattr(torch_npu._C, "_npu_get_soc_version", lambda: 261)
    npu_double.vendor_ops.clear()
    with launches() as kernels:
        result = torch._scaled_mm(*call)
    assert not kernels and "aclnnQuantMatmulV5" in npu_double.vendor_ops
    assert_matches(result, oracle.scaled_mm(*call))
