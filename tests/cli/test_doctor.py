"""`doctor`, as a user runs it."""

import json
import sys
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from tests.processes import DOUBLE, ROOT, run
from torch_fp8_ascend.diagnostics.advice import anonymous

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


def test_torch_npu_with_no_cann():
    found = report(
        "--only", "environment", python=sys.executable, PYTHONPATH=str(ROOT / ".venv/rigs/npu")
    )
    assert not found["ok"] and "set_env.sh" in found["advice"][0]


def test_names_and_homes_are_left_out(monkeypatch):
    monkeypatch.setenv("HOME", "/data/home/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    text = "/data/home/ada/env/lib/x.py, /tmp/torchinductor_ada, ada@host, /mnt/ada/k.so, adapter"
    assert anonymous(text) == ".../x.py, .../torchinductor_USER, USER@host, .../k.so, adapter"
