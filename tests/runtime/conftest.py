import dataclasses

import pytest

from tests.devices import set_target
from torch_fp8_ascend.runtime import launch_cache, selector, store, tuning, verdicts

REAL_VERDICT = verdicts.verdict


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Turns the self-checks on, with an empty cache. Calling it forgets all but the files."""

    def forget():
        for cached in (verdicts.store, verdicts._store_for, tuning.store, selector._select):
            cached.cache_clear()
        for kept in (launch_cache.entries, selector._warned, selector._refused, verdicts._unsaved):
            kept.clear()
        store._has_warned = False

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TORCH_FP8_ASCEND_BACKEND")
    monkeypatch.setattr(verdicts, "verdict", REAL_VERDICT)
    forget()
    yield forget
    forget()


@pytest.fixture
def small_chip(monkeypatch):
    """A check has more tiles than cores, and each is slow to interpret."""
    target = set_target(monkeypatch, cores=2, self_check=True)
    set_target(monkeypatch, vector=dataclasses.replace(target.vector, programs=2))


@pytest.fixture
def faults():
    import npu_double

    yield npu_double.faults
    npu_double.faults.clear()
