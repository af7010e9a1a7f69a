"""Block scales, beyond the OpInfos: range, the native MX path, messages, and CUDA's answers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

import torch_fp8_ascend as fp8
from tests.compiling import compiled, run_compiled
from tests.devices import DEVICE, launches, refusal, set_target
from tests.inputs import (
    BF16,
    CUBES_ORDER,
    DEEPSEEK,
    E4M3,
    E5M2,
    E8M0,
    FP4,
    FP16,
    FP32,
    MX,
    NV,
    PAIRINGS,
    PAIRS,
    block_call,
    full,
    meaning,
    randn,
    scale,
)
from tests.planning import plans
from torch_fp8_ascend.runtime import tuning
from torch_fp8_ascend.runtime.paths import Path
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values


@pytest.fixture(autouse=True)
def portable_mx(monkeypatch):
    set_target(monkeypatch, scaled_dot=False)


def with_codes(codes, k):
    scales = codes.contiguous().view(E8M0)
    return meaning(scales, values(scales).repeat(32, 1)[:, :k])


def mx_call(a, b, scale_a, scale_b):
    return a, b, [scale_a], [3], [], [scale_b], [3], [], None, FP32


@pytest.mark.parametrize("dtype", [E4M3, E5M2, FP4])
def test_the_whole_e8m0_range(dtype):
    """Every code meets one that brings the product back, though neither side fits in a float."""
    codes = torch.randperm(255).to(torch.uint8)
    k = 32 * len(codes)
    a, w = randn(3, k, dtype=dtype), randn(16, k, dtype=dtype)
    if dtype != FP4:
        a = (a.float() * torch.finfo(dtype).max / 8).to(dtype)
    scales = with_codes(codes.expand(3, -1), k), with_codes((254 - codes).expand(16, -1), k)
    call = mx_call(a, w.t(), *scales)
    result = torch._scaled_mm_v2(*call)
    assert np.isfinite(values(result)).all()
    assert_matches(result, oracle.scaled_mm_v2(*call))


def test_extreme_codes_on_one_side_and_nan():
    codes = torch.tensor([[0], [1], [127], [254], [254], [255]], dtype=torch.uint8)
    a = torch.tensor([448, 448, 1, 2**-9, 0, 1])[:, None].expand(6, 32).to(E4M3).to(DEVICE)
    scales = with_codes(codes, 32), with_codes(torch.tensor([[127], [129]], dtype=torch.uint8), 32)
    call = mx_call(a, full((32, 2), 1, E4M3), *scales)
    right = np.outer([448 * 2.0**-127, 448 * 2.0**-126, 1, 2.0**118, 0, np.nan], [32, 128])
    np.testing.assert_array_equal(values(torch._scaled_mm_v2(*call)), right)


@pytest.fixture
def native_mx(monkeypatch):
    set_target(monkeypatch, scaled_dot=True)


@pytest.mark.parametrize(
    ("size", "layout", "dtypes", "native"),
    [
        ((130, 140, 576), "strided", (E4M3, E4M3), True),
        ((3, 140, 192), "pairs", (E5M2, E5M2), True),
        ((3, 140, 96), "strided", (E4M3, E4M3), False),
        ((3, 140, 128), "pairs", (E4M3, E5M2), False),
        ((3, 140, 128), "swizzled", (E4M3, E4M3), False),
    ],
)
def test_dot_scaled_takes_only_what_ascend_reads_right(native_mx, size, layout, dtypes, native):
    call = *block_call(2, size, MX, layout, dtypes, CUBES_ORDER), randn(size[1]), FP32
    with fp8.record() as notes:
        assert_matches(torch._scaled_mm_v2(*call), oracle.scaled_mm_v2(*call))
        if native:
            result = compiled(lambda *x: torch._scaled_mm_v2(*x))(*call)
            assert_matches(result, oracle.scaled_mm_v2(*call))
    assert {"dot_scaled" in note.reason for note in notes} == {native}


def test_only_tune_gives_dot_scaled_a_weight_that_it_must_transpose(monkeypatch):
    target = set_target(monkeypatch, scaled_dot=True)
    call = *block_call(2, (3, 140, 192), MX, "pairs"), None, FP32
    with fp8.record() as notes:
        torch._scaled_mm_v2(*call)
        tile = plans(target, 3, recipes=MX, for_tuning=True, scales_k_major=True)[0]
        monkeypatch.setattr(tuning, "fastest", lambda *_: Path("triton", tile).name)
        set_target(monkeypatch)  # so that the call is planned afresh
        assert_matches(torch._scaled_mm_v2(*call), oracle.scaled_mm_v2(*call))
    assert ["dot_scaled" in note.reason for note in notes] == [False, True]


@pytest.mark.parametrize(
    ("recipes", "layout", "dtypes"),
    [(DEEPSEEK, "strided", PAIRS[0]), (MX, "swizzled", PAIRS[1]), (NV, "swizzled", (FP4, FP4))],
)
def test_split_k_cuts_between_blocks(recipes, layout, dtypes):
    call = *block_call(1, (2, 40, 8300), recipes, layout, dtypes), randn(40), None, FP32
    with launches() as kernels:
        assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))
    assert kernels[-1] == "split_k_reduce_kernel"


def test_the_functional_api_with_an_epilogue_and_dynamic_sizes():
    def layer(a, b, scale_a, scale_b):
        kinds = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
        return F.scaled_mm(a, b, scale_a, kinds[0], scale_b, kinds[1]).neg()

    a, b, (scale_a,), _, _, (scale_b,), _, _ = block_call(2, (40, 272, 400), DEEPSEEK)
    result, ran = run_compiled(layer, a, b, scale_a, scale_b, dynamic=True)
    expected = oracle.scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16)
    assert_matches(-result, expected)
    assert_matches(-layer(a, b, scale_a, scale_b), expected)
    assert ran == ["template"]


def test_the_loose_labels_of_torch_npus_users():
    for recipes, layout, label in ((MX, "pairs", 1), (DEEPSEEK, "strided", 4)):
        a, b, scale_a, scale_b = block_call(1, (5, 256, 256), recipes, layout)
        result = torch._scaled_mm_v2(
            a, b, [scale_a], [label], [], [scale_b], [label], [], None, FP32
        )
        assert_matches(result, oracle.scaled_mm(a, b, scale_a, scale_b, out_dtype=FP32))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "1x128", "128x128", "1x32"])
@pytest.mark.parametrize(("wide", "narrow", "m"), [(BF16, E4M3, 3), (FP16, E5M2, 70)])
def test_weight_only(recipe, wide, narrow, m):
    x, bias = randn(m, 200, dtype=wide), randn(140)
    w, w_scale = fp8.quantize(randn(140, 200) * scale(140, 1), recipe, narrow)
    grid = values(w_scale).reshape(len(w_scale), -1)
    spread = oracle.per_element(grid, recipe, w.shape) if "x" in recipe else grid
    sums = oracle.product(values(x), values(w), 1.0, spread)
    with launches() as kernels:
        result = torch.ops.fp8_ascend.weight_only_linear(x[None], w, w_scale, bias)
    assert_matches(result[0], oracle.finished(*sums, values(bias), None, wide))
    assert kernels == ["scaled_mm_kernel"]
    op = torch.ops.fp8_ascend.weight_only_linear.default
    torch.library.opcheck(op, (x, w, w_scale, bias), test_utils="test_faketensor")


@pytest.mark.cuda
@pytest.mark.parametrize("recipes", PAIRINGS[:3], ids=" by ".join)
@pytest.mark.parametrize("version", [1, 2])
def test_stock_cuda_reads_the_same_layouts(recipes, version):
    """Its strides are those that cuBLAS demands."""
    op, call = (torch._scaled_mm, torch._scaled_mm_v2)[version - 1], []
    for x in block_call(version, (256, 384, 512), recipes):
        (scales,) = x if isinstance(x, list) and x and torch.is_tensor(x[0]) else [x]
        is_a = len(call) == 2
        if hasattr(scales, "per_element") and recipes[not is_a] == "1x128":
            along_rows = is_a or version == 2
            laid_out = scales.t().contiguous().t() if along_rows else scales.contiguous()
            scales = meaning(laid_out, scales.per_element)
            x = scales if version == 1 else [scales]
        call.append(x)
    call.append(None)
    expected = (oracle.scaled_mm, oracle.scaled_mm_v2)[version - 1](*call, out_dtype=BF16)
    assert_matches(op(*call, out_dtype=BF16), expected)
    fp8.disable("cuda")
    assert_matches(op(*call, out_dtype=BF16), expected)


def test_messages():
    v1, v2 = torch._scaled_mm, torch._scaled_mm_v2
    a, b, scale_a, scale_b = block_call(1, (16, 256, 256), DEEPSEEK)
    assert_expected_inline(
        refusal(v1, a, b, scale_a, scale(3, 2)),
        """\
scale_b fits no recipe: got torch.float32 (16, 2) by torch.float32 (3, 2). M = 16, N = 256, K = 256 would take
  tensorwise/rowwise, in torch.float32: scale_a one element, (16, 1) or (16,); scale_b one element, (1, 256) or (256,)
  1x128 by 128x128, in torch.float32: scale_a (16, 2); scale_b (2, 2) or (4, 2)
  128x128 by 1x128, in torch.float32: scale_a (1, 2) or (1, 4); scale_b (2, 256)
  1x128 by 1x128, in torch.float32: scale_a (16, 2); scale_b (2, 256)
  128x128 by 128x128, in torch.float32: scale_a (1, 2) or (1, 4); scale_b (2, 2) or (4, 2)
  1x32 by 1x32, in torch.float8_e8m0fnu: scale_a (16, 4, 2) or (1024,) swizzled and contiguous; scale_b (4, 256, 2) or (2048,) swizzled and contiguous""",
    )
    assert_expected_inline(
        refusal(v2, a, b, [scale_a], [4], [], [scale_b], [1], [], None, BF16),
        """recipe_a and recipe_b must be tensorwise/rowwise, 1x128 by 128x128, 128x128 by 1x128, 1x128 by 1x128, 128x128 by 128x128 or 1x32 by 1x32 for these operands, but got 1x128 by rowwise""",
    )
    sides = [scale_a], [4], [], [scale_b], [5], []
    assert_expected_inline(
        refusal(v2, a, b, *sides, None, BF16, (1, 1)),
        """scale_b of shape (2, 2) is ambiguous: it could mean (blocks along K, rows), or (rows, blocks along K). Transpose the operand itself, and leave contraction_dim out.""",
    )
    a, b, scale_a, scale_b = block_call(1, (128, 128, 128), MX, "pairs")
    assert_expected_inline(
        refusal(v2, a, b, [scale_a], [3], [1], [scale_b], [3], [1], None, BF16),
        """scale_a of shape (128, 2, 2) is ambiguous: it could mean Ascend's pairs in the order (rows, blocks along K), or swizzled scales. Pass swizzled scales flat, and others with no swizzle.""",
    )
    a, b, *scales = block_call(1, (16, 16, 64), NV, "swizzled", (FP4, FP4))
    assert_expected_inline(
        refusal(v1, a, b, *scales),
        """out_dtype must be torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn or torch.float8_e5m2, but got torch.float4_e2m1fn_x2""",
    )
    assert_expected_inline(
        refusal(v1, a, b, scale(), scale(), None, None, BF16),
        """\
scale_a and scale_b fit no recipe: got torch.float32 () by torch.float32 (). M = 16, N = 16, K = 64 would take
  1x32 by 1x32, in torch.float8_e8m0fnu: scale_a (16, 1, 2) or (512,) swizzled and contiguous; scale_b (1, 16, 2) or (512,) swizzled and contiguous
  1x16 by 1x16, in torch.float8_e4m3fn: scale_a (512,) swizzled and contiguous; scale_b (512,) swizzled and contiguous""",
    )
