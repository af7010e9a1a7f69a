"""Importing the package, and TORCH_FP8_ASCEND=1, in fresh processes."""

import pytest

from tests.processes import DOUBLE, output_of, run

pytestmark = pytest.mark.host

PLAIN_CALL = """
a = torch.ones(16, 32).to(torch.float8_e4m3fn).npu()
scale = torch.tensor([0.5]).npu()
try:
    result = torch._scaled_mm(a, a.t(), scale, scale)
    print(result.dtype, result.cpu().float().unique().tolist())
except RuntimeError as error:
    print("int8" if "161002" in str(error) and "DT_INT8" in str(error) else error)
"""
FIXED = "torch.float8_e4m3fn [8.0]"


@pytest.mark.parametrize(
    ("imports", "variable", "expected"),
    [
        ("torch, torch_npu", "0", "int8"),
        ("torch_fp8_ascend, torch", "0", FIXED),
        ("torch_npu, torch_fp8_ascend, torch", "0", FIXED),
        ("torch", "1", FIXED),
        ("torch_npu, torch", "1", FIXED),
        ("torch_fp8_ascend, torch_npu, torch", "1", FIXED),
    ],
)
def test_any_import_order(tmp_path, imports, variable, expected):
    script = f"import {imports}\n{PLAIN_CALL}"
    assert output_of(script, tmp_path, TORCH_FP8_ASCEND=variable) == expected


def test_with_torchs_autoload_off(tmp_path):
    script = f"import torch, torch_fp8_ascend, torch_npu\n{PLAIN_CALL}"
    assert output_of(script, tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD="0") == FIXED


def test_importing_starts_no_device_and_loads_no_compiler(tmp_path):
    script = """
        import sys, torch
        assert "torch_fp8_ascend" not in sys.modules
        before = set(sys.modules)
        import torch_fp8_ascend
        heavy = {"triton", "torch._inductor", "torch._dynamo"} & (set(sys.modules) - before)
        tables = [torch._C._dispatch_dump(f"aten::{op}") for op in ("_scaled_mm", "_scaled_mm.out")]
        rows = "".join(tables).splitlines()
        ours = {row.split(":")[0] for row in rows if "overrides.py" in row}
        print(torch.npu.is_initialized(), heavy, ours)
    """
    assert output_of(script, tmp_path) == "False set() {'PrivateUse1'}"


COMPILED_CALL = """
import npu_double
a, scale = torch.ones(16, 32).to(torch.float8_e4m3fn).npu(), torch.tensor([0.5]).npu()
def both(a, s):
    v1 = torch._scaled_mm(a, a.t(), s, s, scale_result=s)
    return v1, torch._scaled_mm_v2(a, a, [s], [0], [], [s], [0], [], None, None, [1, 1])
compiled = torch.compile(both, fullgraph=True)
compiled(a, scale)  # the first call also runs self-checks
npu_double.launches.clear()
results = compiled(a, scale)
names = [launch.kernel.__name__[:10] for launch in npu_double.launches]
print([result.cpu().float().unique().item() for result in results], names)
"""


def test_imported_after_a_first_compile(tmp_path):
    script = f"import torch, torch_npu._inductor, torch_fp8_ascend\n{COMPILED_CALL}"
    assert output_of(script, tmp_path) == "[4.0, 8.0] ['triton_tem', 'triton_tem']"


def test_another_npu_backend_calls_the_eager_op(tmp_path):
    script = f"import torch, torch_fp8_ascend\n{COMPILED_CALL}"
    printed = output_of(script, tmp_path, TORCHINDUCTOR_NPU_BACKEND="triton_experimental")
    assert printed == "[4.0, 8.0] ['scaled_mm_', 'scaled_mm_']"


def test_a_chip_with_no_tile_table_keeps_its_stock_kernel(tmp_path):
    script = (
        f"import torch, torch_fp8_ascend\n{PLAIN_CALL.replace('else error', 'else repr(error)')}"
    )
    assert "only on the Ascend950" in output_of(script, tmp_path, NPU_DOUBLE_SOC="Ascend310P3")


def test_the_double_passes_arguments_and_the_exit_code(tmp_path):
    (tmp_path / "exit.py").write_text("import sys; sys.exit(int(sys.argv[1]))")
    assert run(DOUBLE, "exit.py", "7", cwd=tmp_path).returncode == 7


def test_cpu_asks_for_the_interpreter(tmp_path):
    script = """
        import torch_fp8_ascend
        try:
            torch_fp8_ascend.enable("cpu")
        except RuntimeError as error:
            print(error)
    """
    assert "set TRITON_INTERPRET=1" in output_of(script, tmp_path, on_double=False)
