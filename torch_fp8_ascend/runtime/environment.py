"""What a verdict depends on: the chip, the software under us, and our own source."""

import functools
import hashlib
import importlib.metadata
import os
import shutil
from pathlib import Path

import torch

from torch_fp8_ascend.backends.interpreter import is_interpreted

# With these, Triton-Ascend makes other binaries, or launches them in another way.
_COMPILER_SETTINGS = (
    "TRITON_ALL_BLOCKS_PARALLEL",
    "TRITON_ASCEND_ARCH",
    "TRITON_DISABLE_FFTS",
    "TRITON_NPU_COMPILER_PATH",
)

# By the name of a library, the version that our integration with it was tried on.
tried_versions: dict[str, str] = {}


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
        # Huawei's compiler is also released apart from CANN. Asking its version starts a process.
        compiler = shutil.which("bishengir-compile")
        found["bishengir-compile"] = compiler and f"{os.path.getsize(compiler)} bytes"
        found |= {name: os.environ[name] for name in _COMPILER_SETTINGS if name in os.environ}
    return {"chip": chip(device), **found, "kernels": source_digest()}


def installed(distribution: str) -> str | None:
    return next((x.version for x in importlib.metadata.distributions(name=distribution)), None)


@functools.cache
def source_digest() -> str:
    package = Path(__file__).parents[1]
    sources = sorted(package.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
