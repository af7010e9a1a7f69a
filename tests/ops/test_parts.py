"""A new fusion is an epilogue and nothing else, and a template carries only what it calls."""

import ast
import re
import sys

import numpy as np
import pytest
import torch
from torch._inductor.utils import run_and_get_code

import torch_fp8_ascend as fp8
from tests import recipes
from tests.compiling import compiled
from tests.devices import DEVICE, launches
from tests.gated import gated_mm
from tests.inputs import DEEPSEEK, E4M3, block_call, gemm_inputs, grouped_call, randn, scale
from tests.processes import ROOT, run
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import values

SIZE = 40, 272, 160
CALLS = {
    "rowwise": lambda: gemm_inputs(*SIZE),
    "128-block": lambda: block_call(1, SIZE, DEEPSEEK),
    "grouped": lambda: grouped_call(1, "m", (7, 33), SIZE, DEEPSEEK),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_second_accumulator_a_reduction_and_a_further_output(name):
    gate, other = CALLS[name](), CALLS[name]()
    up = gate[0], other[1], gate[2], other[3], *gate[4:]
    gate, up = ((*call, randn(SIZE[1]), None, E4M3) for call in (gate, up))
    with launches() as kernels:
        data, scales, width = gated_mm(gate, up)
    left, right = (
        (oracle.grouped_mm if name == "grouped" else oracle.scaled_mm)(*x) for x in (gate, up)
    )
    exact = np.maximum(left.value, 0) * right.value
    error = left.error * abs(right.value) + right.error * (abs(left.value) + left.error)
    starts = range(0, SIZE[1], width)
    amax, slack = (np.maximum.reduceat(x, starts, 1) for x in (abs(exact), error))
    assert len(kernels) == 1
    assert (abs(values(scales).T * 448 - amax) <= slack + 2**-21 * amax + 2**-116).all()
    each = values(scales).T.repeat(width, 1)[:, : SIZE[1]]
    rounding = np.maximum(2**-4 * (abs(exact) + error), 2**-10 * each) * (1 + 2**-20)
    assert (abs(values(data) * each - exact) <= error + rounding).all()


@pytest.mark.parametrize("m", [4, 40])
def test_a_template_carries_only_the_functions_that_it_calls(m):
    def layer(x, *weights):
        return recipes.linear(fp8.quantize(x, "rowwise"), *weights).relu()

    with torch._inductor.config.patch(force_disable_caches=True):
        _, (code,) = run_and_get_code(
            compiled(layer), randn(m, 64), randn(48, 64, dtype=E4M3), scale(1, 48)
        )
    sources = re.findall(r"async_compile.triton\('triton_tem\w+', '''(.*?)'''", code, re.DOTALL)
    assert len(sources) == (1 if m == 4 else 2)
    for source in sources:
        kernel, *carried = (x for x in ast.parse(source).body if isinstance(x, ast.FunctionDef))
        named = {x.id for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Name)}
        assert carried and {x.name for x in carried} <= named, kernel.name
        assert DEVICE == "cuda" or not re.search("asm|descriptor", source)
    assert m == 4 or "tl.dot" not in sources[0]


@pytest.mark.host
def test_triton_ascend_caches_a_kernel_by_its_parts():
    script = """
from torch_fp8_ascend.kernels.assembly import assemble
from torch_fp8_ascend.kernels.gemm import dots, mainloops
import triton.backends
assert "ascend" in triton.backends.backends
print(len({assemble(mainloops.plain_loop, DOT=x).cache_key for x in (dots.fp8_dot, dots.fp4_dot)}))
"""
    rig = {"PYTHONPATH": str(ROOT / ".venv/rigs/ascend"), "TRITON_INTERPRET": "0"}
    done = run(sys.executable, "-c", script, **rig)
    assert done.stdout.split()[-1:] == ["2"], done.stderr
