"""The real vLLM and vllm-ascend on the double, against the dequantised model in float64."""

import itertools
import re

import pytest

from tests.serving.cases import BATCHES, NEW_CHIP, SERVED, TWO_RANKS, Case, fp8
from tests.serving.checkpoints import assert_close, qwen3_moe

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("name", SERVED)
def test_log_probabilities(engines, tmp_path, name):
    case = SERVED[name]
    result, log = engines.answer(case, tmp_path)
    assert result, log[-6000:]
    assert f"torch_fp8_ascend serves these FP8 layers: {case.serves}\n" in log
    answers = zip(itertools.chain(*BATCHES), result["tokens"], result["logprobs"], strict=True)
    rounds = case.quantization is None or not case.serves.endswith("weight_only)")
    assert_close(tmp_path / "plain", answers, rounds)

    for at_start, in_service in zip(result["at_start"], result["in_service"], strict=True):
        assert in_service["kernels"] and set(in_service["kernels"]) <= set(at_start["kernels"])
        assert bool(at_start["graph_ops"]) == ("compilation_config" in case.options)
        assert {x: at_start["shapes"][f"model.layers.0.{x}"] for x in case.shapes} == case.shapes
        narrow = [x for x, dtype in at_start["dtypes"].items() if dtype == "torch.float8_e4m3fn"]
        counts = re.findall(r"(\d+) (linear|expert)", case.serves)
        assert len(narrow) == sum(int(n) * (2 if kind == "expert" else 1) for n, kind in counts)


def test_a_shard_that_would_cut_a_block_is_refused(engines, tmp_path):
    case = Case(NEW_CHIP, qwen3_moe(moe_intermediate_size=128), *fp8("block"), "", TWO_RANKS)
    result, log = engines.answer(case, tmp_path)
    assert result is None and "64 columns of a weight, which cuts through" in log
    assert "or add --enable-expert-parallel" in log


def test_a_scale_that_the_checkpoint_lacks_is_named(engines, tmp_path):
    case = Case(NEW_CHIP, qwen3_moe(), fp8("tensor", "static")[0], fp8("tensor")[1])
    result, log = engines.answer(case, tmp_path)
    assert result is None and "input_scale" in log.rpartition("ValueError")[2]
