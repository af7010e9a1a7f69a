"""What a verdict depends on: the chip, the software under us, and our own source."""

import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

import torch


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def chip(device: torch.device) -> str:
    if device.type == "cpu":
        return "interpreter"
    name = torch.get_device_module(device.type).get_device_name(device)
    return f"{name}, interpreted" if is_interpreted() else name


def versions(device: torch.device) -> dict[str, str | None]:
    """Triton-Ascend overwrites Triton's files and misreports its version, so pip is asked."""
    found = {name: installed(name) for name in ("torch", "torch-npu", "triton", "triton-ascend")}
    if device.type == "npu":
        from torch_npu.utils import get_cann_version

        found["CANN"] = get_cann_version()
    return {"chip": chip(device), **found, "kernels": source_digest()}


def installed(distribution: str) -> str | None:
    return next((x.version for x in importlib.metadata.distributions(name=distribution)), None)


@functools.cache
def source_digest() -> str:
    package = Path(__file__).parents[1]
    sources = sorted([*package.rglob("*.py"), *package.rglob("*.jinja")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
