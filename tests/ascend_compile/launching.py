"""Ways to make the package launch its kernels on the NPU double, each giving compiler jobs."""

import contextlib
import dataclasses
from unittest import mock

import npu_double
import torch

from tests.ascend_compile.capture import every_option, job_for
from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.planner import plan_gemm
from torch_fp8_ascend.backends.request import Memory, Request
from torch_fp8_ascend.runtime import launch_cache

# MX takes its portable path, unless `choosing` is told otherwise.
TARGET = dataclasses.replace(
    backends.target_for(torch.device("npu", 0)), scaled_dot=False, self_check=False
)
backends.target_for = lambda device: TARGET
every_option().start()


@contextlib.contextmanager
def choosing(index, **facts):
    """Forces one tile of those that a call may take. Yields the list of them, once known."""
    offered = []

    def tiles(request, multiply):
        tiles = TARGET.tiles(request, multiply)
        offered[:] = offered or tiles  # later paths ask too, but are never reached
        return [tiles[index % len(tiles)] if tiles == offered else tiles[0]]

    with mock.patch.object(
        backends, "target_for", lambda _: dataclasses.replace(TARGET, tiles=tiles, **facts)
    ):
        yield offered


def launches_of(function, *args, compile=None):
    """What a call launches when nothing is remembered from an earlier one."""
    npu_double.launches.clear()
    launch_cache.entries.clear()
    torch._dynamo.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        (function if compile is None else torch.compile(function, fullgraph=True, **compile))(*args)
    return list(npu_double.launches)


def is_inductors_own(launch):
    return launch.kernel.__name__.startswith(("triton_poi", "triton_per", "triton_red"))


def launch_at_tile(index, function, *args, compile=None):
    """The first kernel that a call launches, and the tiles that it could have taken."""
    with choosing(index) as offered:
        return launches_of(function, *args, compile=compile)[0], offered


def sizes_that_take(tile, offered):
    """The classes of shapes, with N = K = 4,096, for which the last eager call's kind takes it."""
    gemm = list(launch_cache.entries.values())[-1].work
    target = dataclasses.replace(TARGET, tiles=lambda *_: offered)

    def chosen(m):
        sized = dataclasses.replace(gemm, m=m, n=4096, k=4096)
        return plan_gemm(target, Request(sized, Memory(True, True, False)))[0].tile

    return ", ".join(str(m) for m in (1, 16, 64, 128, 512, 4096) if str(chosen(m)) == str(tile))


def at_every_tile(name, native, function, *args, **options):
    index, offered = 0, [None]
    while index < len(offered):
        launch, offered = launch_at_tile(index, function, *args, **options)
        job = job_for(launch, f"{name}, {offered[index]}", native)
        yield job if options else job | {"default_for": sizes_that_take(offered[index], offered)}
        index += 1


def launches_at_every_tile(name, function, *args):
    """For an eager call that may take several kernels."""
    for index, tile in enumerate(launch_at_tile(0, function, *args)[1]):
        with choosing(index):
            launches = launches_of(function, *args)
        for launch in launches:
            yield job_for(launch, f"{name}, {tile}, {launch.kernel.__name__}")


def at_largest_tile(name, native, function, *args, **options):
    launch, offered = launch_at_tile(-1, function, *args, compile=options)
    return job_for(launch, f"{name}, {offered[-1]}", native)


def every_launch(name, function, *args, compile=None, native=False):
    ours = launches_of(function, *args, compile=compile)
    assert not any(map(is_inductors_own, ours)), f"{name} is not fused"
    for number, launch in enumerate(ours, 1):
        yield job_for(launch, f"{name} ({number} of {len(ours)})", native and number == 1)
