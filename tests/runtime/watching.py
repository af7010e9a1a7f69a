"""Runs a call twice, and gives what the package said about it."""

import warnings

import pytest

import torch_fp8_ascend as fp8
from tests.compiling import compiled

each_mode = pytest.mark.parametrize("mode", ["eager", "compiled"])


def run(mode, op, *call):
    """The result, the last note, and our warnings."""
    with warnings.catch_warnings(record=True) as caught, fp8.record() as notes:
        warnings.simplefilter("always")
        function = op if mode == "eager" else compiled(lambda *x: op(*x))
        result = function(*call)
        function(*call)
    return result, notes[-1], [str(x.message) for x in caught if "fp8_ascend" in str(x.message)]
