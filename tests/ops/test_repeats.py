"""A repeated call skips the checks and the plan, and must still be right."""

import gc
import weakref

import pytest
import torch

from tests import reference
from tests.devices import DEVICE, launches
from tests.inputs import BF16, E4M3, FP32, gemm_inputs, randn, scale
from tests.opinfos import op_db
from tests.reference import assert_matches
from torch_fp8_ascend.ops import repeats, scaled_mm


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(repeats, "known", {})


@pytest.mark.parametrize("op", op_db, ids=lambda op: op.name)
def test_samples_again_with_other_data(monkeypatch, op):
    for _ in range(2):
        for sample in list(op.sample_inputs(DEVICE, E4M3))[:: 1 if DEVICE == "cuda" else 3]:
            args = sample.input, *sample.args
            assert_matches(op.op(*args, **sample.kwargs), op.ref(*args, **sample.kwargs))
        monkeypatch.setattr(scaled_mm, "describe", None)
    assert sum(bool(seen.launches) for seen in repeats.known.values()) > len(repeats.known) / 2


def test_a_tensor_passed_twice_and_then_not():
    a, s = randn(48, 64, dtype=E4M3), scale(48)
    for call in ((a, a.t(), s, s, s), (*gemm_inputs(48, 48, 64)[:2], *(scale(48) for _ in "abc"))):
        assert_matches(torch._scaled_mm(*call, None, FP32), reference.scaled_mm(*call, None, FP32))
    assert [bool(seen.launches) for seen in repeats.known.values()] == [True, True]


def test_the_same_strides_at_another_alignment():
    whole, (_, *rest) = randn(40, 96, dtype=E4M3), gemm_inputs(40, 48, 64)
    for start in (0, 16, 3, 19):
        call = whole[:, start : start + 64], *rest, None, None, BF16
        assert_matches(torch._scaled_mm(*call), reference.scaled_mm(*call))


def test_a_split_sum_and_nothing_is_kept_alive():
    for _ in range(2):
        call = *gemm_inputs(2, 16, 8192), randn(16), None, BF16
        with launches() as kernels:
            result = torch._scaled_mm(*call)
        assert_matches(result, reference.scaled_mm(*call))
        assert len(kernels) == 2
        storages = [weakref.ref(x.untyped_storage()) for x in (*call[:5], result)]
        del call, result
        gc.collect()
        assert not any(storage() is not None for storage in storages)
