import csv
import re
import sys

import pytest

import torch_fp8_ascend as fp8
from tests.processes import DOUBLE, ROOT, run

SMALL = "--steps", 3, "--width", 32, "--depth", 1, "--length", 16, "--batch", 2
# Four layers, each with a forward GEMM and two backward ones, of which gw_hp keeps one in bf16.
GEMMS = {"tensorwise": 12, "rowwise": 12, "rowwise_with_gw_hp": 8}


def losses(folder):
    with open(folder / "training_loss.csv") as file:
        return {name: list(map(float, rest)) for name, *rest in zip(*csv.reader(file), strict=True)}


def test_every_recipe_trains_through_our_kernels(tmp_path, example):
    with fp8.record() as calls:
        example("training.py", *SMALL, "--out", tmp_path)
    assert [call.path for call in calls] == ["triton"] * 3 * sum(GEMMS.values())
    curves = losses(tmp_path)
    bf16 = curves.pop("bf16")
    assert list(curves) == [f"ours {recipe}" for recipe in GEMMS]
    # With no gradients for the FP8 layers, the last loss would be off by 0.05.
    assert all(curve == pytest.approx(bf16, abs=0.02) for curve in curves.values())
    assert (tmp_path / "training_loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.accelerator
def test_compiled_training_follows_eager(tmp_path, example):
    """tests/lowerings/test_torchao.py compiles the other two recipes."""
    recipe = "rowwise_with_gw_hp"
    options = *SMALL, "--recipes", recipe, "--sides", "ours", "--out"
    example("training.py", *options, tmp_path / "eager")
    with fp8.record() as calls:
        example("training.py", *options, tmp_path / "compiled", "--compile")
    assert sum(call.path == "template" for call in calls) == GEMMS[recipe]
    eager, compiled = (losses(tmp_path / name)[f"ours {recipe}"] for name in ("eager", "compiled"))
    assert compiled == pytest.approx(eager, abs=0.02)


@pytest.mark.host
@pytest.mark.parametrize("python", [sys.executable, DOUBLE], ids=["cpu", "npu"])
def test_two_gloo_ranks_match_one_process(python):
    torchrun = python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    if python is not DOUBLE:
        hidden["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    done = run(*torchrun, ROOT / "examples" / "distributed.py", TRITON_INTERPRET="1", **hidden)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert done.stdout.count("gathered a Float8TrainingTensor") == 2
    errors = re.findall(r"off by (\S+); paths: {'triton': 6}", done.stdout)
    assert len(errors) == 4 and all(float(error) < 1e-5 for error in errors)
