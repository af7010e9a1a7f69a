"""Which calls go to stock PyTorch's kernel, and that they mean the same there."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from tests.compiling import compiled
from tests.devices import DEVICE, launches, set_target
from tests.inputs import BF16, DEEPSEEK, E4M3, E5M2, FP16, FP32, MX, gemm_inputs, rng
from torch_fp8_ascend.backends.hopper import cublas
from torch_fp8_ascend.backends.hopper.target import hopper
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.runtime import gemm_execution
from torch_fp8_ascend.runtime.paths import PLAIN_TORCH
from torch_fp8_ascend.scaling.describe import describe
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.gemms import Gemms

ROWWISE = Gemms(20, 48, 64)
TENSORWISE = replace(ROWWISE, recipes=("tensorwise",) * 2)
BLOCKS = Gemms(20, 256, 512, DEEPSEEK)
ODD = Style("rows", "odd")
TAKEN = [
    ROWWISE,
    replace(ROWWISE, m=2, bias=BF16, fast=True),
    replace(ROWWISE, m=19, v2=True, out=FP16, bias=FP16, dtypes=(E5M2, E4M3)),
    replace(ROWWISE, styles=(ODD, Style("rows", "aligned")), style_rest=ODD, bias=BF16),
    replace(ROWWISE, form="out", out=FP32),
    replace(TENSORWISE, dtypes=(E4M3, E5M2), out=FP32),
    replace(TENSORWISE, m=1, bias=BF16, style_rest=ODD),
    replace(TENSORWISE, k=32768 + 16, fast=True),
    BLOCKS,
    replace(BLOCKS, v2=True, fast=True, bias=BF16),
    replace(BLOCKS, style_rest=Style("columns"), out=FP32),
    replace(BLOCKS, m=4, n=128, style_rest=ODD),
]
REFUSED = [
    replace(ROWWISE, out=E4M3, scale_result=True),
    replace(ROWWISE, bias=FP32),
    replace(ROWWISE, bias=FP32, out=FP32),
    replace(ROWWISE, dtypes=(E5M2, E5M2)),
    replace(ROWWISE, recipes=("tensorwise", "rowwise")),
    replace(ROWWISE, styles=(Style("columns"), Style())),
    replace(ROWWISE, n=40),
    replace(ROWWISE, k=72),
    replace(ROWWISE, form="m"),
    replace(ROWWISE, recipes=MX, layouts=("pairs",) * 2),
    replace(BLOCKS, m=19),
    replace(BLOCKS, k=768),  # stock takes this one, and is wrong by 44%
]


@pytest.fixture(autouse=True)
def as_with_cuda_13(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(cublas, "_IS_RECENT", True)


def request_of(gemms):
    case = gemms.draw(rng(), "normal")
    call = BINDERS[case.op.overloadpacket.default](*case.args)
    return gemm_execution.lay_out(call, describe(call, case.out))[1]


@pytest.mark.host
def test_which_calls_it_takes():
    assert all(cublas.supports(request_of(x)) for x in TAKEN)
    assert not any(cublas.supports(request_of(x)) for x in REFUSED)


@pytest.mark.host
@pytest.mark.parametrize("gemms", [ROWWISE, TENSORWISE, BLOCKS], ids=lambda x: x.recipes[0])
def test_by_default_it_gets_large_calls_unless_fusion_saves_more(gemms):
    def is_default(m, k, saves_pass=False):
        request = request_of(gemms)
        gemm = replace(request.gemm, m=m, n=4096, k=k)
        return cublas.is_default(replace(request, gemm=gemm, saves_pass=saves_pass))

    assert is_default(4096, 1024) and not is_default(16, 1024)
    assert is_default(4096, 8192, saves_pass=True) and not is_default(4096, 1024, saves_pass=True)


@pytest.mark.host
def test_a_large_fast_gemm_loses_least_by_keeping_its_epilogue():
    def is_default(m, fast):
        request = request_of(ROWWISE)
        gemm = replace(request.gemm, m=m, n=4096, k=4096, fast_accum=fast)
        return cublas.is_default(replace(request, gemm=gemm, saves_pass=True))

    assert not is_default(4096, True) and is_default(4096, False) and is_default(512, True)


@pytest.mark.cuda
@pytest.mark.parametrize("gemms", TAKEN + REFUSED, ids=str)
def test_a_call_means_the_same_wherever_it_goes(monkeypatch, gemms):
    monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", "vendor")
    for _ in range(3):  # the later ones may be replays
        case = gemms.draw(rng(), "normal").on(DEVICE)
        with fp8.record() as notes, launches() as kernels:
            case.check(case())
        is_taken = gemms in TAKEN
        assert [note.path for note in notes] == ["vendor" if is_taken else "triton"]
        assert is_taken == (set(kernels) <= {"transpose_scales_kernel"})


@pytest.mark.parametrize(
    ("after", "path"),
    [
        (F.relu, "template"),
        (F.gelu, "eager op"),
        (lambda y: y, "eager op"),
        (lambda y: y.relu().amax(1), "eager op"),
        (lambda y: y[:, :8].relu(), "eager op"),
    ],
    ids=["light", "heavy", "nothing", "a reduction", "a part"],
)
def test_a_graph_keeps_our_kernel_only_where_that_saves_a_pass(monkeypatch, after, path):
    def layer(*tensors):
        return after(torch._scaled_mm(*tensors, None, None, BF16))

    def in_torch(gemm, inputs):
        return gemm_execution.run(target, gemm, inputs, PLAIN_TORCH)[0], []

    tensors = gemm_inputs(400, 32, 64)
    right, target = layer(*tensors), set_target(monkeypatch, hopper(132))
    monkeypatch.delenv("TORCH_FP8_ASCEND_BACKEND")
    if DEVICE == "cpu":  # which has no cuBLAS
        monkeypatch.setattr(cublas, "run", in_torch)
    with fp8.record() as notes, torch._inductor.config.patch(force_disable_caches=True):
        torch.testing.assert_close(compiled(layer)(*tensors), right, rtol=2**-6, atol=1e-2)
    assert [x.path for x in notes] == [path] + ["vendor"] * (path == "eager op")
