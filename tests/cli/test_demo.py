import re
import sys

import pytest

from tests.processes import DOUBLE, run

pytestmark = pytest.mark.host
LAUNCHES = r"(?s)kernels before: 3\n.*kernels after: 1\n +triton_tem_"


def test_demo_on_a_950(tmp_path):
    done = run(DOUBLE, "-m", "torch_fp8_ascend", "demo", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("device: npu:0 (Ascend 950)")
    assert done.stdout.count(": ok") == 2 and re.search(LAUNCHES, done.stdout)


def test_demo_on_a_910b(tmp_path):
    done = run(DOUBLE, "-m", "torch_fp8_ascend", "demo", cwd=tmp_path, NPU_DOUBLE_SOC="Ascend910B4")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("device: npu:0 (Ascend 910B)") and done.stdout.count(": ok") == 2
    assert re.search(r"(?s)errors before: 1\n.*FP8.*kernels after: .*triton_tem_", done.stdout)


def test_demo_on_the_cpu(tmp_path):
    done = run(sys.executable, "-m", "torch_fp8_ascend", "demo", "--device=cpu", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(": ok") == 2 and re.search(LAUNCHES, done.stdout)
