"""Both clients fall back to bf16 in silence, so the path matters as much as the error."""

import re

import pytest


@pytest.mark.parametrize(
    ("script", "cases"),
    [
        ("torchao_inference.py", ["PerTensor", "PerRow"]),
        ("comfy.py", ["e4m3", "e5m2 input", "MXFP8"]),
    ],
)
def test_client(example, script, cases):
    errors = dict(re.findall(r"(.+): (\S+)% from bf16; paths: \['triton'\]", example(script)))
    assert list(errors) == cases
    # Rounding to e4m3 adds 2.7% of noise to an operand, and to e5m2 twice that.
    assert all(2 < float(error) < 7 for error in errors.values())
