"""Random calls on random tiles, to find kernels that the fixed lists lack. SEED picks the draw."""

import dataclasses
import os
import random
from unittest import mock

import torch
import torch.nn.functional as F

from tests import epilogues, recipes
from tests.ascend_compile.capture import job_for
from tests.ascend_compile.launching import choosing, is_inductors_own, launches_of
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32, randn, scale
from torch_fp8_ascend.diagnostics.stress import random_calls
from torch_fp8_ascend.testing.gemms import Gemms

SEED = int(os.environ.get("SEED", 0))
CALLS, GRAPHS = 400, 100
NPU, WIDE = torch.device("npu", 0), (BF16, FP16, FP32)


def jobs_of(name, rng, function, *args):
    """The kernels are not run: only what they are launched with matters."""
    with (
        choosing(rng.randrange(420)),
        mock.patch("npu_double.kernels.exact_run"),
        # A 910B refuses a cast that is left to Inductor. Our kernels meet the real compiler.
        mock.patch("npu_double.kernels.faults", set()),
    ):
        ours = [x for x in launches_of(function, *args) if not is_inductors_own(x)]
    return [job_for(launch, f"{launch.kernel.__name__} in {name}") for launch in ours]


def with_edge_sizes(variant, rng):
    """The stress test's sizes hold few of the 1s that a launch turns into constants."""
    if not isinstance(variant, Gemms):
        edges = {"rows": 1, "k": rng.choice([1, 1, 2, 20])}
    elif rng.random() < 0.25:
        return dataclasses.replace(variant, m=range(1, 17), n=range(1, 65), k=16384)
    else:
        edges = {"m": 1, "n": 1} | ({} if variant.recipes[0][0] == "1" else {"k": 1})
    chosen = {name: size for name, size in edges.items() if rng.random() < 0.2}
    return dataclasses.replace(variant, **chosen)


def random_jobs():
    rng = random.Random(SEED)
    for _ in range(CALLS):
        variant = with_edge_sizes(rng.choice(random_calls.kinds())(rng), rng)
        case = variant.draw(rng).on(NPU)
        yield from jobs_of(f"{variant} on {case}", rng, case)


def random_graph_jobs():
    rng = random.Random(SEED)
    for _ in range(GRAPHS):
        name, layer, args = draw_layer(rng)
        dynamic = rng.random() < 0.2
        compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
        yield from jobs_of(name + ", dynamic" * dynamic, rng, compiled, *args)


def draw_layer(rng):
    producers = {
        "nothing": lambda x, gain: x,
        "RMSNorm": recipes.rms_norm,
        "SiLU": lambda x, gain: recipes.silu_and_multiply(x),
    }
    consumers = epilogues.FUSED | {"nothing": lambda y, x: y, "GELU": lambda y, x: F.gelu(y)}
    if "910" in torch.npu.get_device_name():
        del consumers["requantise"]  # there, a user's own cast to FP8 fails with or without us
    m, n = rng.choice([1, 1, 4, 16, 20, 128, 300]), rng.choice([1, 40, 48, 256, 2560])
    before = rng.choice(list(producers))
    after = rng.choice([name for name in consumers if m % 4 == 0 or name != "3-D residual"])
    quantize, rowwise = rng.choice(recipes.SPELLINGS + recipes.BLOCK_SPELLINGS), rng.random() < 0.5
    in_blocks = quantize in recipes.BLOCK_SPELLINGS
    k = rng.choice([128, 384, 2048, 4096, 16384] + ([] if in_blocks else [1, 20, 200, 1100, 9000]))
    wide, narrow, out = rng.choice(WIDE), rng.choice([E4M3, E4M3, E5M2]), rng.choice(WIDE)
    weights = (
        randn(n, k, dtype=narrow),
        scale(-(-n // 128), k // 128) if in_blocks else scale(1, n if rowwise else 1),
        rng.choice([None, randn(n, dtype=out)]),
    )

    def layer(x, gain, more, *weights):
        x = producers[before](x, gain)
        if in_blocks:
            return consumers[after](recipes.block_linear(quantize(x), *weights, out), more)
        return consumers[after](recipes.linear(quantize(x, rowwise), *weights, out), more)

    x, gain = randn(m, k * (2 if before == "SiLU" else 1), dtype=wide), randn(k, dtype=wide)
    name = f"{before}, {quantize.__name__}, {rowwise=}, {after}, {m, n, k}, {wide, narrow, out}"
    return name, layer, (x, gain, epilogues.operands(m, n), *weights)
