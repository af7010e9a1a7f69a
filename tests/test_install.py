"""The wheel, as a user installs and runs it outside the checkout."""

import importlib.metadata
import re
import sys
import zipfile

import pytest

from tests.installing import build_wheel, fresh_environment, needed_by, succeed
from tests.processes import DOUBLE, ROOT

pytestmark = pytest.mark.host


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("build"))


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    files = (x for x in (ROOT / "torch_fp8_ascend").rglob("*") if x.is_file())
    sources = {str(x.relative_to(ROOT)) for x in files if x.parent.name != "__pycache__"}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == sources | {"_torch_fp8_ascend_startup.py", "torch_fp8_ascend.pth"}


def test_demo_and_doctor(wheel, tmp_path):
    command = fresh_environment(tmp_path / "env", wheel, ["cpu"]) / "torch-fp8-ascend"
    demo = succeed(command, "demo", "--device=cpu", cwd=tmp_path)
    assert demo.stdout.count(": ok") == 2 and "triton_tem_" in demo.stdout
    doctor = succeed(command, "doctor", "--device=cpu", "--only", "dot e4m3 x e5m2", cwd=tmp_path)
    assert doctor.stdout.endswith("Our ops are right on cpu.\n")


def test_with_neither_triton_nor_torch_npu(wheel, tmp_path):
    python = fresh_environment(tmp_path / "env", wheel, skip=["triton"]) / "python"
    script = """if True:
        import pathlib, sys
        print("_torch_fp8_ascend_startup" in sys.modules)  # the .pth file's doing
        from torch_fp8_ascend.cli import main
        print(main(["demo", "--device=npu"]), main(["demo"]))
        pathlib.Path("triton.py").touch()  # as beside a CUDA build of torch, which brings Triton
        sys.path_importer_cache.clear()
        print(main(["demo"]))
    """
    done = succeed(python, "-c", script, cwd=tmp_path, TORCH_FP8_ASCEND="1")
    assert done.stdout.split() == ["True", "1", "1", "1"]
    assert done.stderr.splitlines()[-3:] == [
        "Cannot use npu: 'npu' needs torch_npu and CANN: No module named 'torch_npu'",
        "Cannot use cpu: 'cpu' needs Triton: install triton",
        "Cannot use cpu: 'cpu' needs ml_dtypes for Triton's interpreter: install ml_dtypes",
    ]
    assert "torch_fp8_ascend is off" not in done.stderr


def test_torch_npu_with_no_cann(tmp_path):
    no_cann = {"PYTHONPATH": str(ROOT / ".venv/rigs/npu"), "LD_LIBRARY_PATH": ""}
    done = succeed(sys.executable, "-c", "import torch_fp8_ascend", cwd=tmp_path, **no_cann)
    assert "torch_fp8_ascend is off: 'npu' needs torch_npu and CANN: " in done.stderr


def test_torch_npu_with_no_triton(tmp_path):
    script = "import sys; sys.modules['triton'] = None; import torch_fp8_ascend"
    done = succeed(DOUBLE, "-c", script, cwd=tmp_path)
    assert "torch_fp8_ascend is off: 'npu' needs Triton: install triton-ascend" in done.stderr


def test_only_the_cpu_extra_brings_upstream_triton():
    """It would overwrite Triton-Ascend's files. An Ascend machine's torch does not ask for it."""
    ours = importlib.metadata.distribution("torch-fp8-ascend")
    assert "triton" in needed_by(ours, ["cpu"], skip=["torch"])
    assert "triton" not in needed_by(ours, ["examples", "test"], skip=["torch"])


def test_on_ascend_make_holds_pip_to_the_installed_stack(tmp_path):
    stack = {"torch_npu": "2.13.0", "triton_ascend": "3.2.2"}
    for name, version in stack.items():
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    make = "make", "--dry-run", "--always-make", f"PYTHON={sys.executable}", ".venv/rigs/clients"
    plan = succeed(*make, cwd=ROOT, ASCEND_HOME_PATH="/cann", PYTHONPATH=str(tmp_path)).stdout
    installs = [line for line in plan.splitlines() if "pip install" in line]
    assert len(installs) == 2 and "[cpu" not in plan
    for line in installs:
        assert re.search(r"torch==.* torch.npu==2.13.0 .*triton.ascend==3.2.2 ", line)
