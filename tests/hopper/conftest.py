import types

import pytest

from tests.devices import DEVICE


def pytest_ignore_collect(collection_path):
    """These run on CUDA and in the interpreter."""
    return DEVICE == "npu" or None


@pytest.fixture(autouse=True)
def as_on_hopper(monkeypatch):
    """Assembly only orders instructions and launches, as the interpreter does anyway."""
    if DEVICE == "cpu":
        import triton.language as tl
        from triton.runtime.interpreter import InterpreterBuilder

        from torch_fp8_ascend.lowerings import buffers

        def first_operand(builder, text, constraints, values, *rest):
            result = values[0] if values else tl.full([], 0, tl.int32).handle
            return types.SimpleNamespace(get_result=lambda index: result)

        monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", first_operand)
        for question in "is_aligned", "_rows_start_words":  # on a CPU, Inductor never knows
            monkeypatch.setattr(buffers, question, lambda *_: True)
