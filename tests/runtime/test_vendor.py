"""The vendor's kernels for groups, MX and NZ weights, reached through torch_npu's own C++."""

import contextlib

import numpy as np
import pytest
import torch

import torch_fp8_ascend as fp8
from tests.compiling import compiled
from tests.devices import DEVICE, launches, set_target
from tests.inputs import (
    BF16,
    DEEPSEEK,
    E4M3,
    FP4,
    FP32,
    MX,
    PAIRS,
    STYLES,
    block_call,
    grouped_call,
    randn,
    rng,
)
from torch_fp8_ascend.backends.ascend.nz import to_nz
from torch_fp8_ascend.runtime import tuning, verdicts
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values
from torch_fp8_ascend.testing.gemms import Gemms

pytestmark = pytest.mark.double
ROWS, FP4S = ("rowwise", "rowwise"), (FP4, FP4)
DENSE, DENSE_NZ = "aclnnQuantMatmulV5", "aclnnQuantMatmulWeightNz"
GROUPED, GROUPED_NZ = "aclnnGroupedMatmulV4", "aclnnGroupedMatmulWeightNz"
TAIL, OURS = "zero_tail_kernel", "grouped_mm_kernel"


@pytest.fixture(autouse=True)
def auto(monkeypatch, enabled):
    monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", "auto")


@pytest.fixture
def forced(monkeypatch, auto):
    monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", "vendor")


@contextlib.contextmanager
def kernels():
    """Yields CANN's GEMMs and then our own kernels, once the block has ended."""
    import npu_double

    npu_double.vendor_ops.clear()
    ran = []
    with launches() as ours:
        yield ran
    ran += [name for name in npu_double.vendor_ops if name.startswith("aclnn")] + ours


def check(call, weight=None, mode="eager"):
    """The kernels that a call ran, with `weight` in place of its B."""
    is_grouped = call[1].dim() == 3 or (call[4] is not None and call[4].dtype == torch.int32)
    op = torch._scaled_grouped_mm if is_grouped else torch._scaled_mm
    run = op if mode == "eager" else compiled(lambda *x: op(*x))
    with kernels() as ran:
        result = run(call[0], call[1] if weight is None else weight, *call[2:])
    assert_matches(result, (oracle.grouped_mm if is_grouped else oracle.scaled_mm)(*call))
    return ran


def experts(m, recipes=ROWS, layout="strided", dtypes=PAIRS[0], out=BF16, bias=None):
    call = grouped_call(1, "m", (m // 3, 0, m // 2), (m, 40, 128), recipes, layout, dtypes)
    return *call, bias, None, out


def linear(m, n=40, k=96, dtypes=PAIRS[0], recipes=MX):
    return *block_call(1, (m, n, k), recipes, "pairs", dtypes), None, None, BF16


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32).to(DEVICE)


@pytest.mark.parametrize(("recipes", "layout"), [(ROWS, "strided"), (MX, "pairs")])
def test_a_large_grouped_call_keeps_the_kernel_that_stock_gave_it(recipes, layout):
    call = *grouped_call(1, "m", (200, 312), (512, 40, 128), recipes, layout), None, None, BF16
    fp8.disable("npu")
    assert check(call) == [GROUPED]
    fp8.enable("npu")
    assert check(call) == check(call) == check(call, mode="compiled") == [GROUPED, TAIL]


def test_which_other_grouped_calls_it_gets_by_default():
    for call in (
        experts(512, dtypes=PAIRS[3]),
        experts(512, dtypes=PAIRS[2], out=FP32),
        experts(512, MX, "swizzled"),
        experts(512, MX, "pairs", FP4S),
    ):
        assert check(call) == [GROUPED, TAIL]
    for call in (
        experts(511),
        experts(512, out=FP32),
        experts(512, bias=randn(40)),
        experts(512, DEEPSEEK),
    ):
        assert check(call) == [OURS]


def drawn():
    def styled(style, *how, **more):
        ends = (130, 130, 290) if how[-1] == "m" else ()
        styles = {"styles": (STYLES[style],) * 2, "style_rest": STYLES[style]}
        return Gemms(300, 140, 250, *how, **styles, **more, v2=True, ends=ends)

    for style in ("k_major", "mn_major", "strided"):
        for form in ("mm", "m"):
            for layout in ("strided", "pairs", "swizzled"):
                yield styled(style, MX, (layout,) * 2, form, dtypes=PAIRS[1])
                yield styled(style, MX, (layout,) * 2, form, dtypes=FP4S)
        yield styled(style, DEEPSEEK, ("strided", "padded"), "m")
        for recipes in (ROWS, ("tensorwise",) * 2, ("tensorwise", "rowwise")):
            yield styled(style, recipes, ("strided",) * 2, "m", out=E4M3)


def test_it_takes_every_recipe_and_layout_that_cann_has(forced):
    for gemms in drawn():
        case = gemms.draw(rng(), "normal").on(DEVICE)
        with kernels() as ran:
            case.check(case())
        assert ran[:2] == ([GROUPED, TAIL] if gemms.form == "m" else [DENSE]), gemms


@pytest.mark.parametrize("dtypes", [PAIRS[0], FP4S])
@pytest.mark.parametrize("form", ["mm", "m"])
def test_dense_operands_that_lie_along_m_and_n(forced, form, dtypes):
    columns = STYLES["mn_major"]._replace(gaps="none")
    gemms = Gemms(50, 40, 128, MX, ("pairs",) * 2, form, dtypes=dtypes, styles=(columns,) * 2)
    case = gemms.draw(rng(), "normal").on(DEVICE)
    with kernels() as ran:
        case.check(case())
    assert ran == ([GROUPED, TAIL] if form == "m" else [DENSE])


def test_what_cann_refuses_stays_ours(forced):
    size = 8, 16, 32
    for call in (
        experts(8, bias=randn(40)),
        experts(8, ("128x128", "128x128")),
        (*grouped_call(1, "n", (6, 10), size, ROWS), None, None, BF16),
        (*grouped_call(1, "m", (1, 1), (2, 16, 0), ROWS), None, None, BF16),
        linear(8, k=96, dtypes=FP4S),
    ):
        assert not any(name.startswith("aclnn") for name in check(call))


@pytest.mark.parametrize(("groups", "first"), [(1024, GROUPED), (1025, OURS)])
def test_cann_has_a_limit_on_groups(monkeypatch, forced, groups, first):
    set_target(monkeypatch, cores=1)
    assert check(grouped_call(1, "m", (0,) * (groups - 1) + (3,), (4, 2, 16), ROWS))[0] == first


@pytest.mark.parametrize("ends", [(30, 10, 35), (-5, 2**31 - 1, 7), (-(2**31), -1, -9), (0, 0, 40)])
def test_bad_offsets_are_clamped_with_no_pass_over_the_result(forced, ends):
    import npu_double

    a, b, *scales, _ = grouped_call(1, "m", (10, 10, 20), (40, 500, 64), MX, "pairs")
    call = a, b, *scales, offsets(*ends)
    with kernels() as ran:
        result = torch._scaled_grouped_mm(*call)
    small_ops = {name.split(".")[1] for name in npu_double.vendor_ops if "." in name}
    assert ran == [GROUPED, TAIL] and small_ops == {"tril", "amax", "clamp", "_to_copy"}
    assert_matches(result, oracle.grouped_mm(*call))


def test_a_captured_graph_follows_new_offsets(forced):
    """The double fails a capture in which the host waits."""
    call = experts(40, MX, "swizzled")[:5]
    graph, right = torch.npu.NPUGraph(), call[4].clone()
    call[4].copy_(offsets(40, 40, 40))
    with kernels() as ran, torch.npu.graph(graph):
        result = torch._scaled_grouped_mm(*call)
    graph.replay()
    call[4].copy_(right)
    graph.replay()
    assert ran == [GROUPED, TAIL]
    assert_matches(result, oracle.grouped_mm(*call))


def test_swizzled_scales_too_short_for_their_offsets_give_nan(forced):
    *tensors, _ = grouped_call(1, "m", (40, 0), (40, 24, 64), MX, "swizzled")
    with kernels() as ran:
        result = values(torch._scaled_grouped_mm(*tensors, offsets(32, 38)))
    assert ran == [GROUPED, TAIL]
    assert np.isfinite(result[:32]).all() and np.isnan(result[32:38]).all()
    assert (result[38:] == 0).all()


@pytest.fixture
def conversions(monkeypatch):
    import torch_npu

    real, made = torch_npu.npu_format_cast, []
    monkeypatch.setattr(torch_npu, "npu_format_cast", lambda *x: made.append(x) or real(*x))
    return made


@pytest.mark.parametrize("k_major", [True, False])
def test_an_nz_weight_goes_as_it_is_at_any_m(conversions, k_major):
    for m in (1, 512):
        for call, right in (linear(m), [DENSE_NZ]), (experts(m, MX, "pairs"), [GROUPED_NZ, TAIL]):
            weight = to_nz(call[1] if k_major else call[1].contiguous())
            assert check(call, weight) == check(call, weight) == right
    assert not conversions


def test_an_nz_weight_passes_through_a_compiled_graph(conversions):
    dense, grouped = linear(512), experts(8, MX, "pairs")
    assert check(dense, to_nz(dense[1]), "compiled") == [DENSE_NZ]
    assert check(grouped, to_nz(grouped[1]), "compiled") == [GROUPED_NZ, TAIL]
    assert not conversions


def test_a_cached_launch_tells_nz_from_nd_and_from_a_slice(conversions):
    call = linear(4, n=32)
    whole = to_nz(call[1])
    part = to_nz(torch.cat([call[1].t().view(torch.uint8)] * 2).view(E4M3))[:32].t()
    assert (whole.shape, whole.stride()) == (part.shape, part.stride())
    ours = check(call)
    for _ in range(2):
        assert [check(call, x) for x in (whole, part, None)] == [[DENSE_NZ], ours, ours]
    assert len(conversions) == 2 and DENSE not in ours


def test_an_nz_weight_that_cann_refuses_is_converted(conversions):
    for call, right in (
        (linear(512, dtypes=PAIRS[1]), [DENSE]),
        (linear(512, n=1), [DENSE]),
        (experts(512), [GROUPED, TAIL]),
    ):
        assert check(call, to_nz(call[1])) == right
    assert len(conversions) == 3


@pytest.mark.parametrize(("name", "value"), [("BACKEND", "triton"), ("FORCE", "torch")])
def test_other_paths_convert_an_nz_weight_on_every_call(monkeypatch, conversions, name, value):
    monkeypatch.setenv(f"TORCH_FP8_ASCEND_{name}", value)
    for call in (linear(4), experts(8, MX, "pairs")):
        weight = to_nz(call[1])
        assert check(call, weight) == check(call, weight) == check(call)
    assert len(conversions) == 4


def test_a_tile_tuned_on_an_nd_weight_does_not_take_an_nz_one(monkeypatch, restart):
    set_target(monkeypatch, self_check=False)
    monkeypatch.setattr(tuning, "fastest", lambda *_: "a tile of ours")
    call = linear(512)
    assert DENSE not in check(call) and check(call, to_nz(call[1])) == [DENSE_NZ]


def checked_calls():
    yield experts(512), False, GROUPED
    yield experts(512, MX, "swizzled", FP4S), False, GROUPED
    yield experts(8, MX, "pairs"), True, GROUPED_NZ
    yield linear(8), True, DENSE_NZ
    yield linear(512, k=128, dtypes=FP4S), False, DENSE


def test_each_kernel_has_a_self_check_of_its_own(monkeypatch, restart):
    monkeypatch.setenv("TORCH_FP8_ASCEND_STRICT", "1")
    set_target(monkeypatch, cores=2)
    check(linear(512))
    for call, nz, name in checked_calls():
        weight = to_nz(call[1]) if nz else None
        assert [check(call, weight).count(name) for _ in range(2)] == [2, 1]
    assert not verdicts.stored_failures(call[0].device)


@pytest.mark.parametrize("index", [0, 2, 3])
def test_a_kernel_that_fails_it_is_passed_over(monkeypatch, restart, faults, index):
    set_target(monkeypatch, cores=2, scaled_dot=False)
    faults.add("vendor")
    call, nz, _ = list(checked_calls())[index]
    with pytest.warns(match="vendor failed its self-check"):
        check(call, to_nz(call[1]) if nz else None)
