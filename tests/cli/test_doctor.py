"""`doctor`, as a user runs it."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from packaging.requirements import Requirement

from tests.processes import DOUBLE, ROOT, run
from torch_fp8_ascend.cli import main
from torch_fp8_ascend.diagnostics.advice import anonymous
from torch_fp8_ascend.runtime import environment, verdicts
from torch_fp8_ascend.runtime.store import Store

pytestmark = pytest.mark.host
DOCTOR = "-m", "torch_fp8_ascend", "doctor"


def report(*arguments, python=DOUBLE, **variables):
    done = run(python, *DOCTOR, "--json", *arguments, **variables)
    found = json.loads(done.stdout)
    assert done.returncode == (not found["ok"])
    assert str(Path.home()) + "/" not in done.stdout and str(ROOT) not in done.stdout
    return found


def statuses(found):
    return [(row["stock"]["status"], row["ours"]["status"]) for row in found["probes"]]


def test_the_double_gives_the_950s_own_results():
    done = run(DOUBLE, *DOCTOR)
    table = done.stdout[done.stdout.index("probe  ") :].splitlines(keepends=True)
    assert_expected_inline(
        "".join(line for line in table if not line.startswith(" ")),
        """\
probe                     stock     ours
environment               ok        ok
e4m3 tensor               ok        ok
e4m3 copy                 ok        ok
e4m3 cast round trip      ok        ok
e4m3 pointwise            ok        ok
e4m3 amax                 ok        ok
e5m2 tensor               ok        ok
e5m2 copy                 ok        ok
e5m2 cast round trip      ok        ok
e5m2 pointwise            ok        ok
e5m2 amax                 ok        ok
dot e4m3 x e4m3           ok        ok
dot e5m2 x e5m2           ok        ok
dot e4m3 x e5m2           wrong     ok
dot_scaled e4m3           wrong     ok
dot_scaled e5m2           wrong     ok
torch._scaled_mm          error     ok
large                     -         ok
split sum                 -         ok
block scales              -         ok
fp4                       -         ok
grouped                   -         ok
compiled                  -         ok
task queue                -         ok

Stock Triton gives wrong numbers with no error: dot e4m3 x e5m2, dot_scaled e4m3, dot_scaled e5m2.
Our ops avoid these. Do not use them in kernels of your own.

Stock torch._scaled_mm fails here: import torch_fp8_ascend before you call it.

Our ops are right on npu.
""",
    )
    assert done.returncode == 0 and "DT_INT8" in done.stdout and "Ascend950PR_9599" in done.stdout


@pytest.mark.parametrize(
    ("fault", "expected", "advice"),
    [
        ("no-fp8-kernels", [("ok", "ok"), ("error", "ok")], "too old for FP8"),
        ("no-kernels", [("error", "ok"), ("error", "ok")], "no working Ascend backend"),
        ("crash", [("ok", "ok"), ("crash", "crash")], "Please send this report"),
    ],
)
def test_a_failure_is_one_row_with_advice(fault, expected, advice):
    found = report("--only", "environment", "e4m3 copy", NPU_DOUBLE_FAULTS=fault)
    assert statuses(found) == expected and found["ok"] == (expected[1][1] == "ok")
    assert advice in " ".join(found["advice"])


def test_a_hang_is_one_row():
    found = report("--timeout", "3", "--only", "e4m3 copy", NPU_DOUBLE_FAULTS="hang")
    assert statuses(found) == [("timeout", "timeout")] and "raise --timeout" in found["advice"][0]


def test_pypis_triton_ascend_cannot_compile(tmp_path):
    stack = {"NPU_DOUBLE_TRITON_ASCEND": "3.2.0", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    found = report("--only", "compiled", TORCH_FP8_ASCEND_FORCE="torch", **stack)  # no self-checks
    (advice,) = found["advice"]
    assert not found["ok"] and "torch.compile cannot work" in advice and "3.2.1 or later" in advice


def test_the_npu_extra_does_not_take_pypis_triton_ascend():
    (line,) = re.findall(r"(?m)^npu = (.*)", (ROOT / "pyproject.toml").read_text())
    versions = {x.name: x.specifier for x in map(Requirement, json.loads(line))}["triton-ascend"]
    assert "3.2.0" not in versions and versions.contains("3.2.2.dev1", prereleases=True)


def test_stored_failures_show_until_they_are_cleared(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    saved = Store("verdicts", environment.versions(torch.device("cpu")))
    saved.add({"a good kernel": verdicts.PASSED, "a bad kernel": "3 elements are wrong"})
    arguments = "--device=cpu", "--only", "environment"
    done = run(sys.executable, *DOCTOR, *arguments)
    assert done.returncode == 0 and "--clear-failures" in done.stdout.splitlines()[-1]
    assert "a bad kernel: 3 elements are wrong" in done.stdout and "good" not in done.stdout
    found = report(*arguments, "--clear-failures", python=sys.executable)
    assert found["ok"] and found["stored_failures"] == {} and not saved.path.exists()


@pytest.mark.parametrize("seconds", ["inf", "nan", "0"])
def test_a_bad_timeout_is_one_line(capsys, seconds):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--timeout", seconds])
    _usage, error = capsys.readouterr().err.split("torch-fp8-ascend doctor: error: ")
    assert error == f"argument --timeout: must be above 0 and at most 2000000, but got {seconds}\n"


def test_torch_npu_with_no_cann():
    found = report(
        "--only", "environment", python=sys.executable, PYTHONPATH=str(ROOT / ".venv/rigs/npu")
    )
    assert not found["ok"] and "set_env.sh" in found["advice"][0]


def test_names_and_homes_are_left_out(monkeypatch):
    monkeypatch.setenv("HOME", "/data/home/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr("platform.node", lambda: "rack7")
    text = "/data/home/ada/env/lib/x.py, /tmp/torchinductor_ada, ada@rack7, /mnt/ada/k.so, adapter"
    assert anonymous(text) == ".../x.py, .../torchinductor_USER, USER@HOST, .../k.so, adapter"
