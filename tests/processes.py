"""Runs Python in a fresh process, on the NPU double or without it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOUBLE = ROOT / "tests" / "npu_double" / "run"
VLLM = DOUBLE.with_name("run-vllm")
SET_BY_THE_SUITE = ("TRITON_INTERPRET", "TORCH_FP8_ASCEND_BACKEND")


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if k not in SET_BY_THE_SUITE}
    return (
        inherited | {"NPU_DOUBLE_CORES": "2"} | variables
    )  # a self-check has more tiles than cores


def run(*command, cwd=None, **variables):
    chosen = environment(**variables)
    return subprocess.run(command, cwd=cwd, env=chosen, capture_output=True, text=True)


def output_of(script, folder, on_double=True, **variables):
    """The last line that a script prints. It runs outside the checkout, and must succeed."""
    (folder / "script.py").write_text(textwrap.dedent(script))
    done = run(DOUBLE if on_double else sys.executable, "script.py", cwd=folder, **variables)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()[-1]
