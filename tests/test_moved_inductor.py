"""On a torch whose private Inductor API has moved, compiled code calls the eager ops."""

import sys
from unittest import mock

import pytest
from torch._inductor import compile_fx, lowering
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.fx_passes import post_grad
from torch._inductor.scheduler import Scheduler

from tests.devices import DEVICE
from tests.processes import DOUBLE, ROOT, run
from torch_fp8_ascend import lowerings, switch
from torch_fp8_ascend.ops import opaque

pytestmark = pytest.mark.host


def hooks_now():
    tables = custom_backend_passes, lowering.lowerings, getattr(lowering, "user_lowerings", {})
    return [*map(dict, tables), list(post_grad.pass_patterns), Scheduler.can_fuse]


@pytest.mark.parametrize(
    ("remove", "cause"),
    [
        (lambda patch: patch.setattr(switch, "_COMPILER", "torch._inductor.gone"), "gone"),
        (lambda patch: patch.setitem(sys.modules, "torch._inductor.fx_passes", None), "fx_passes"),
        (lambda patch: patch.delattr(post_grad, "pass_patterns"), "pass_patterns"),
        (lambda patch: patch.delattr(Scheduler, "can_fuse"), "can_fuse"),
        (lambda patch: patch.delattr(compile_fx, "fx_codegen_and_compile"), "fx_codegen"),
        (lambda patch: patch.setattr(lowering, "user_lowerings", (), raising=False), "update"),
    ],
)
def test_one_warning_names_the_cause_and_no_hook_is_left(remove, cause, monkeypatch):
    monkeypatch.delitem(custom_backend_passes, "torch_fp8_ascend")
    before = hooks_now()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning) as caught:
        patch.setattr(opaque, "hide_from_inductor", hide := mock.Mock())
        patch.delitem(sys.modules, "torch_fp8_ascend.lowerings.hooks")
        patch.delattr(lowerings, "hooks")
        remove(patch)
        switch._watch_for_compiler()
    (warning,) = caught
    assert "fusion is off" in str(warning.message) and cause in str(warning.message)
    assert hooks_now() == before and hide.call_count == 1


@pytest.mark.parametrize("python", [sys.executable, DOUBLE], ids=["stock", "double"])
def test_results_stay_right(python, tmp_path):
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCH_FP8_ASCEND_BACKEND": "triton"}
    variables |= {"TRITON_INTERPRET": "1"} if DEVICE == "cpu" else {}
    done = run(python, "-m", "tests.moved_inductor", cwd=ROOT, **variables)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stderr.count("fusion is off") == done.stderr.count("SymbolicGridFn") == 1
