import pytest

from torch_fp8_ascend.ops import convert, repeats, scaled_mm
from torch_fp8_ascend.targets import store, trust, tuning

REAL_VERDICT = trust.verdict


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Turns the self-checks on, with an empty cache. Calling it forgets all but the files."""

    def forget():
        for cached in (
            trust.store,
            trust._store_for,
            tuning.store,
            scaled_mm.choose,
            convert.choose,
        ):
            cached.cache_clear()
        repeats.known.clear()
        trust._warned.clear()
        store._has_warned = False

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TORCH_FP8_ASCEND_BACKEND")
    monkeypatch.setattr(trust, "verdict", REAL_VERDICT)
    forget()
    yield forget
    forget()


@pytest.fixture
def faults():
    import npu_double

    yield npu_double.faults
    npu_double.faults.clear()
