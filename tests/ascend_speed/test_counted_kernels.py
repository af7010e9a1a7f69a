"""The model against kernels that are small enough to count by hand."""

import pytest

from tests.ascend_compile.rig import A910B, A950
from tests.ascend_speed import probes
from tests.ascend_speed.bounds import launch_bound
from tests.ascend_speed.ir import ModelError
from tests.ascend_speed.rates import CHIPS, pessimistic

pytestmark = pytest.mark.host

TILE = 32, 64, 128
FP8 = "fp8e4nv"


@pytest.fixture(scope="module")
def kernels():
    forms = {form: probes.gemm(FP8, "bf16", TILE, form) for form in ("masked", "hinted", "mx")}
    # With K unknown, the sum would pass through UB, to be zeroed there if no step ran.
    forms["one step"] = probes.gemm(FP8, "bf16", TILE, K=128)
    return {
        "950": probes.final_ir(A950, **forms, double=probes.double()),
        "910B": probes.final_ir(
            A910B, plain=probes.gemm("fp16", "fp32", TILE), double=probes.double()
        ),
    }


def gemm(text, m, n, k, programs=1, chip=CHIPS["950"]):
    return launch_bound(text, [None] * 4 + [m, n, k], [programs, 1, 1], chip)


def test_one_step_passes_through_each_pipe_in_turn(kernels):
    bound = launch_bound(kernels["950"]["one step"], [None] * 4 + [32, 64], [1, 1, 1], CHIPS["950"])
    load, feed, multiply, store = 96 * 128 / 100, 96 * 128 / 256, 32 * 64 * 128 / 8192, 4096 / 100
    expected = {"cube MTE2": load, "cube MTE1": feed, "cube M": multiply, "cube FIX": store}
    assert bound.busy == pytest.approx(expected | {"L2 reads": load, "L2 writes": store})
    assert bound.cycles == pytest.approx(load + feed + multiply + store)
    assert bound.limit in ("cube MTE2", "L2 reads")


def test_later_steps_load_while_earlier_ones_multiply(kernels):
    one, four = (gemm(kernels["950"]["masked"], 32, 64, k).cycles for k in (128, 512))
    assert four - one == pytest.approx(3 * 96 * 128 / 100)


def test_a_910b_multiplies_halves(kernels):
    bound = gemm(kernels["910B"]["plain"], *TILE, chip=CHIPS["910B"])
    assert bound.busy["cube MTE1"] == 32 * 256 / 512 + 64 * 256 / 256
    assert bound.busy["cube M"] == 32 * 64 * 128 / 4096
    assert bound.cycles == pytest.approx(96 * 256 / 110 + 80 + 64 + 8192 / 86)


def test_mx_scales_are_loaded_too(kernels):
    bound = gemm(kernels["950"]["mx"], *TILE)
    assert bound.busy["cube MTE2"] == pytest.approx(96 * (128 + 4) / 100)
    assert bound.busy["cube M"] == 32


def test_a_slower_l2_slows_the_loads(kernels):
    bound = gemm(kernels["950"]["masked"], *TILE, chip=pessimistic(CHIPS["950"], ["l2"]))
    assert bound.busy["cube MTE2"] == 96 * 128 / 64


def test_only_a_ragged_tile_with_no_hint_is_zero_filled(kernels):
    masked, hinted = kernels["950"]["masked"], kernels["950"]["hinted"]
    ragged = gemm(masked, 20, 64, 256)
    assert ragged.busy["cube MTE2"] == pytest.approx(2 * (84 * 128 / 100 + 32 * 128 / 256))
    assert ragged.fills_in_loop
    assert gemm(masked, 52, 64, 256, programs=2).fills_in_loop  # on the second core alone
    assert not gemm(masked, 32, 64, 256).fills_in_loop
    assert not gemm(hinted, 20, 64, 256).fills_in_loop


@pytest.mark.parametrize("name", CHIPS)
def test_the_busiest_core_is_found_from_a_table(kernels, name):
    chip = CHIPS[name]
    bound = launch_bound(kernels[name]["double"], [None, None, [1024, 3072, 0]], [3, 1, 1], chip)
    assert bound.busy["vector V"] == 3 * 4096 / 256
    assert bound.busy["vector MTE2"] == pytest.approx(3 * 4096 / chip.l2_read)
    assert bound.busy["vector MTE3"] == pytest.approx(3 * 4096 / chip.ub_to_l2)


@pytest.mark.parametrize("name", CHIPS)
def test_programs_beyond_the_cores_queue_and_share_l2(kernels, name):
    chip = CHIPS[name]
    programs = 2 * chip.cores + 1
    arguments = [None, None, [1024] * programs]
    bound = launch_bound(kernels[name]["double"], arguments, [programs, 1, 1], chip)
    assert bound.busy["vector V"] == 2 * 4096 / 256
    assert bound.busy["L2 reads"] == pytest.approx(3 * 4096 / chip.l2_read)


@pytest.mark.parametrize(
    ("name", "known", "unknown", "message"),
    [
        ("950", "hivm.vmuls", "hivm.vnovel", "unknown vector instruction hivm.vnovel"),
        ("950", "hivm.hir.pipe_barrier", "hivm.hir.novel", "unknown op novel"),
        ("910B", "@vmuls_", "@vnovel_", "unknown routine vnovel_"),
        ("910B", "arith.muli", "arith.novel", "novel"),
    ],
)
def test_what_the_model_does_not_know_is_an_error(kernels, name, known, unknown, message):
    text = kernels[name]["double"].replace(known, unknown)
    with pytest.raises(ModelError, match=message):
        launch_bound(text, [None, None, [1024]], [1, 1, 1], CHIPS[name])


def test_a_loop_over_unknown_data_is_an_error(kernels):
    with pytest.raises(ModelError, match="depends on data"):
        launch_bound(kernels["950"]["double"], [None] * 3, [1, 1, 1], CHIPS["950"])
