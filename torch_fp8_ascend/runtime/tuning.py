"""What `tune` found fastest for each class of shapes. Nothing here times anything."""

import functools

import torch

from torch_fp8_ascend.backends.request import DECODE_ROWS
from torch_fp8_ascend.runtime import environment
from torch_fp8_ascend.runtime.store import Store
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FORMAT_NAMES


@functools.cache
def store(device: torch.device) -> Store:
    """By chip alone, so that it outlives upgrades. An entry only reorders trusted paths."""
    return Store("tuning", {"chip": environment.chip(device)})


def shape_class(gemm: Gemm) -> str:
    """M is rounded up to a power of two. This text is part of the file's format."""
    m = max(DECODE_ROWS, 1 << (gemm.m - 1).bit_length())
    a, b = (FORMAT_NAMES.get(side.dtype, "wide") for side in (gemm.a, gemm.b))
    accumulation = "fast" if gemm.fast_accum else "exact"
    groups = f", {gemm.groups.count} groups along {gemm.groups.cut}" if gemm.groups else ""
    return f"M<={m} N={gemm.n} K={gemm.k}, {a} x {b}, {gemm.recipe}, {accumulation}{groups}"


def fastest(device: torch.device, gemm: Gemm) -> str | None:
    return store(device).entries.get(shape_class(gemm))
