"""The reproducers on stock torch_npu, and the contribution in a copy of it."""

import json
import shutil
import sys

import pytest

from tests.processes import ROOT, output_of, run

pytestmark = pytest.mark.host

# All in one process, since importing torch_npu takes longer than most of them.
PRELUDE = f"""
import contextlib, io, json, runpy, sys
sys.modules["torch_fp8_ascend"] = None  # so it cannot be imported

def reproduce(name):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path({str(ROOT)!r} + f"/upstream/reproducers/{{name}}.py", run_name="__main__")
        except SystemExit as stop:
            print(stop.code)
    return printed.getvalue().splitlines()
"""


def test_each_reproducer_shows_its_defect(tmp_path):
    """The first three are torch_npu's own doing. The double only models the last two."""
    names = ["int8_output", "compiled_v2_on_cpu", "dynamic_column_amax", "mixed_dot", "dot_scaled"]
    script = f"{PRELUDE}\nprint(json.dumps([reproduce(name) for name in {names}]))"
    int8, v2, amax, mixed, scaled = json.loads(output_of(script, tmp_path))
    assert int8[0] == "out_dtype=bfloat16: [8.0]"
    assert int8[1].startswith("DEFECT") and "161002" in int8[1] and "DT_INT8" in "".join(int8)
    assert v2 == [
        "eager: [8.0] on the NPU",
        "compiled: [8.0] on the CPU",
        "DEFECT: the GEMM ran on the CPU",
    ]
    assert amax[:2] == ["static rows: undefined names []", "dynamic rows: undefined names ['x0_0']"]
    assert [line.split()[-1] for line in mixed[:4]] == ["[16.0]", "[24.0]", "[8.0]", "[16.0]"]
    assert scaled[0] != "K = 32: [128.0]" and scaled[1:3] == ["K = 64: [256.0]", "K = 128: [512.0]"]
    assert mixed[-1].startswith("DEFECT") and scaled[-1].startswith("DEFECT")


@pytest.mark.parametrize("fault", ["accumulation", "transpose"])
def test_huaweis_compiler_shows_each_mx_fault(fault):
    script = ROOT / "upstream/reproducers/mx_lowering.py"
    done = run(sys.executable, script, fault, PYTHONPATH=str(ROOT / ".venv/rigs/ascend"))
    assert done.stderr.startswith("DEFECT") and len(done.stdout.splitlines()) == 2, done.stderr


FUSED = """
import npu_double, torch, torch_npu

def layer(x, w, w_scale):
    scale = x.abs().amax(1, keepdim=True) / 448
    data = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return torch._scaled_mm(data, w.t(), scale, w_scale, out_dtype=torch.float32).relu()

reproduced = [reproduce("int8_output"), reproduce("compiled_v2_on_cpu")]
x = torch.tensor([[7.0], [-14.0], [28.0], [-56.0]]).repeat(1, 64)
inputs = x.npu(), torch.ones(32, 64).to(torch.float8_e4m3fn).npu(), torch.full((1, 32), 0.5).npu()
compiled = torch.compile(layer, fullgraph=True)
compiled(*inputs)  # the first call also runs self-checks
npu_double.launches.clear(), npu_double.vendor_ops.clear()
out = compiled(*inputs)
ran = [launch.kernel.__name__[:10] for launch in npu_double.launches] + npu_double.vendor_ops
print(json.dumps([torch_npu.__file__, *reproduced, ran, out.cpu().tolist()]))
"""


def test_a_copy_of_torch_npu_is_fixed_and_fuses(tmp_path):
    copy = tmp_path / "torch_npu"  # beside the script, so it comes before the rig's own
    installed = ROOT / ".venv" / "rigs" / "npu" / "torch_npu"
    shutil.copytree(installed, copy, ignore=shutil.ignore_patterns("include"))
    done = run(sys.executable, ROOT / "upstream" / "contribute.py", copy)
    assert done.returncode == 0, done.stderr
    assert (copy / "test" / "_scaled_fp8" / "test_scaled_fp8.py").exists()

    printed = output_of(PRELUDE + FUSED, tmp_path, TORCH_NPU_FP8_STRICT="1")
    origin, int8, v2, ran, out = json.loads(printed)
    assert origin == str(copy / "__init__.py")
    assert int8 == ["out_dtype=bfloat16: [8.0]", "no out_dtype: torch.float8_e4m3fn [8.0]"]
    assert v2 == ["eager: [8.0] on the NPU", "compiled: [8.0] on the NPU"]
    assert ran == ["triton_tem"]
    assert out == [[value] * 32 for value in (224.0, 0.0, 896.0, 0.0)]
