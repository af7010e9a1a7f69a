"""A cached call skips the checks and the plan, and must still be right."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits
from tests.devices import DEVICE, launches
from tests.inputs import BF16, E4M3, FP32, gemm_inputs, randn, scale
from tests.opinfos import op_db
from torch_fp8_ascend.ops import linear
from torch_fp8_ascend.runtime import gemm, launch_cache
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(launch_cache, "entries", {})


def negated_copy(x):
    """With the same strides and alignment, at another address."""
    storage = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
    return (storage ^ 0x80).view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


@pytest.mark.parametrize("op", op_db, ids=lambda op: op.name)
def test_samples_again_with_other_data(monkeypatch, op):
    samples = list(op.sample_inputs(DEVICE, E4M3))[:: 1 if DEVICE == "cuda" else 3]
    for elsewhere in (lambda x: x, negated_copy):
        for sample in samples:
            args = elsewhere(sample.input), *sample.args
            assert_matches(op.op(*args, **sample.kwargs), op.ref(*args, **sample.kwargs))
        monkeypatch.setattr(gemm, "describe", None)
    assert (
        sum(bool(seen.replays) for seen in launch_cache.entries.values())
        > len(launch_cache.entries) / 2
    )


def test_a_tensor_passed_twice_and_then_not():
    a, s = randn(48, 64, dtype=E4M3), scale(48)
    for call in ((a, a.t(), s, s, s), (*gemm_inputs(48, 48, 64)[:2], *(scale(48) for _ in "abc"))):
        assert_matches(torch._scaled_mm(*call, None, FP32), oracle.scaled_mm(*call, None, FP32))
    assert [bool(seen.replays) for seen in launch_cache.entries.values()] == [True, True]


def test_the_same_strides_at_another_alignment():
    whole, (_, *rest) = randn(40, 96, dtype=E4M3), gemm_inputs(40, 48, 64)
    for start in (0, 16, 3, 19):
        call = whole[:, start : start + 64], *rest, None, None, BF16
        assert_matches(torch._scaled_mm(*call), oracle.scaled_mm(*call))


def test_split_k_and_nothing_is_kept_alive():
    for _ in range(2):
        call = *gemm_inputs(2, 16, 8192), randn(16), None, BF16
        with launches() as kernels:
            result = torch._scaled_mm(*call)
        assert_matches(result, oracle.scaled_mm(*call))
        assert len(kernels) == 2
        storages = [weakref.ref(x.untyped_storage()) for x in (*call[:5], result)]
        del call, result
        gc.collect()
        assert not any(storage() is not None for storage in storages)


@pytest.mark.parametrize(
    ("recipe", "activations", "is_replayed"),
    [
        ("128x128", "dynamic", True),
        ("tensorwise", "dynamic", True),
        ("1x32", "dynamic", True),
        ("rowwise", "static", True),
        ("rowwise", "weight_only", True),
        ("1x32", "static", False),  # a torch op rounds its scale
    ],
)
def test_a_linear_layer_is_replayed_as_one_call(monkeypatch, recipe, activations, is_replayed):
    def drawn():
        given = {"activations": activations, "recipe": recipe}
        given["input_scale"] = scale(1) / 8 if activations == "static" else None
        tensors = randn(2, 3, 256, dtype=BF16), *fp8.quantize(randn(48, 256), recipe), randn(48)
        return lambda: fp8.linear(*tensors, **given)

    drawn()()
    call = drawn()
    with fp8.record() as notes:  # which takes each op in turn
        right = call()
    if is_replayed:
        monkeypatch.setattr(linear, "read_linear", None)
    assert_same_bits(call(), right)
    assert notes


def test_a_linear_layer_whose_input_is_copied_or_watched_is_not_replayed():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.append(op)
            return op(*args, **kwargs or {})

    weight, ops = fp8.quantize(randn(48, 64), "rowwise"), []
    for _ in range(2):
        x = randn(3, 2, 64, dtype=BF16).transpose(0, 1)
        assert_same_bits(fp8.linear(x, *weight), fp8.linear(x.contiguous(), *weight))
    with Seen():
        fp8.linear(x.contiguous(), *weight)
    assert torch.ops.aten._scaled_mm.default in ops
