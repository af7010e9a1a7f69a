"""A drawn program does the same compiled as eagerly.

FUSION_SEEDS=START:STOP, or START:STOP:STEP, runs that range of seeds in place of the usual few.
A seed that also fails with TORCH_FP8_ASCEND_FUSION=0 has met a fault outside the fusion pass.
"""

import os

import numpy as np
import pytest
import torch
from torch._dynamo import maybe_mark_dynamic

from tests import processes
from tests.compiling import compiled
from tests.devices import DEVICE, INTERPRETED
from tests.inputs import FP32
from tests.lowerings.drawn_graphs import FIRST_GATED_SEED, Program
from torch_fp8_ascend import backends
from torch_fp8_ascend.patches import inductor_on
from torch_fp8_ascend.testing.formats import values

# Seed 1 trains, with another reduction of its input. Seed 19 writes to one of two equal tensors.
USUAL = "19:20" if DEVICE == "cpu" else "1:20:6"
SEEDS = range(*map(int, os.environ.get("FUSION_SEEDS", USUAL).split(":")))
if "FUSION_SEEDS" not in os.environ:
    SEEDS = [*SEEDS, *range(FIRST_GATED_SEED, FIRST_GATED_SEED + 3)]
# By chance, an ulp before a cast changes an FP8 code. A fault of the graph shows on any data.
TRIES = 3


def tolerance(program):
    """As a share of a result's largest value."""
    # Inductor keeps bf16 intermediates in fp32, and a chip's sum depends on its tile.
    changes_codes = program.dtype != FP32 or (
        not INTERPRETED and (program.stacked or program.trains)
    )
    return 0.1 if changes_codes else 1e-4 if INTERPRETED else 4e-3


def outcome(program, function, arguments):
    """The results, the inputs as they are afterwards, and any gradients."""
    x, y, gain, rows, w, w_scale = arguments
    x, y = x.clone(), y.clone()
    trained = [t.requires_grad_() for t in (x, y, gain, w)] if program.trains else []
    for matrix in (x, y) if program.dynamic else ():
        maybe_mark_dynamic(matrix, 0)
    found = [*function(x, y, gain, rows, w, w_scale), x, y]
    if trained:
        loss = sum(result.square().sum() for result in found)
        with inductor_on(DEVICE):
            found += torch.autograd.grad(loss, trained, allow_unused=True, materialize_grads=True)
    return found


def difference(program, function, arguments):
    expected, found = (outcome(program, f, arguments) for f in (program.function, function))
    for index, (got, right) in enumerate(zip(found, expected, strict=True)):
        assert (got.shape, got.dtype) == (right.shape, right.dtype), f"result {index} of {program}"
        for earlier in range(index):
            shared = [memory(x[index]) == memory(x[earlier]) for x in (found, expected)]
            assert shared != [True, False], f"results {earlier} and {index} alias in {program}"
        error, size = np.abs(values(got) - values(right)).max(), np.abs(values(right)).max()
        if not error <= tolerance(program) * size:
            return f"result {index} is off by {error:.3g} in {size:.3g}"
    return None


def memory(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_program(seed):
    torch.manual_seed(seed)
    target = backends.target_for(torch.empty(0, device=DEVICE).device)
    program = Program(seed, has_casts=target.fp8 != "emulated")
    print(program)  # for a failure inside the compiler
    function = compiled(program.function)
    for m in program.sizes():
        for _ in range(TRIES):
            if not (found := difference(program, function, program.arguments(m))):
                break
        assert not found, f"at M={m}, {found} in {program}"


@pytest.mark.host
def test_drawn_programs_on_a_910b():
    command = processes.DOUBLE, "-m", "pytest", "-q", "-m", "not host", __file__
    done = processes.run(*command, NPU_DOUBLE_SOC="Ascend910B4", FUSION_SEEDS="9:20:10")
    assert done.returncode == 0, done.stdout[-6000:]
