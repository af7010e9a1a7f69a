"""Builds the CANN double: build_cann.py TORCH_NPU_FOLDER OUTPUT_FOLDER"""

import os
import re
import subprocess
import sys
from pathlib import Path

# torch_npu finds these with dlsym, so its binaries do not list them.
LOOKED_UP = {
    "aclSetCompileopt",
    "aclmdlRICaptureThreadExchangeMode",
    "aclmdlRIDestroy",
    "aclmdlRIGetId",
    "aclnnNpuFormatCast",
    "aclnnQuantMatmulV5",
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyStreamForce",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetStreamOverflowSwitch",
}
ALIASES = ("acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "hccl", "nnopbase", "opapi")


def linked_cann_symbols(torch_npu):
    binaries = [*torch_npu.glob("_C*.so"), *torch_npu.glob("lib/*.so")]
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *binaries], text=True)
    return set(re.findall(r"\bU ((?:acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge)\w+)$", listing, re.MULTILINE))


def build(torch_npu, home):
    for folder in ("compiler", "lib64", "opp", "runtime"):  # torch_npu checks that these exist
        (home / folder).mkdir(parents=True, exist_ok=True)
    succeeding = home / "succeeding.c"
    succeeding.write_text(
        "".join(
            f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n"
            for name in sorted(linked_cann_symbols(torch_npu) | LOOKED_UP)
        )
    )
    library = home / "lib64" / "libascendcl.so"
    sources = [Path(__file__).with_name("cann.c"), succeeding]
    subprocess.check_call([os.environ.get("CC", "cc"), "-shared", "-fPIC", "-o", library, *sources])
    for name in ALIASES:
        alias = library.with_name(f"lib{name}.so")
        alias.unlink(missing_ok=True)
        alias.symlink_to(library.name)


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
