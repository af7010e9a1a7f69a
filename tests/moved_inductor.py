"""Checks eager and compiled calls in a process whose Inductor has lost a name that we import."""

import importlib
import warnings

import torch
import torch._inductor.compile_fx
from torch._inductor import select_algorithm

from tests.devices import DEVICE, launches


def main():
    if DEVICE == "npu":
        importlib.import_module("torch_npu._inductor")
    del select_algorithm.SymbolicGridFn  # the stock kernels have it by now
    warnings.filterwarnings("always", ".*fusion is off")
    import torch_fp8_ascend as fp8  # only now: on an NPU, this hooks into Inductor
    from tests.compiling import compiled
    from tests.inputs import BF16, E4M3, E5M2, as_v2, full, gemm_inputs, grouped_call, scale
    from torch_fp8_ascend.testing import oracle
    from torch_fp8_ascend.testing.formats import assert_matches

    tensors = *gemm_inputs(32, 32, 32)[:2], scale(1, 1), scale(1, 1)
    rescale, out = scale(1), full((32, 32), "nan", E5M2)
    v2 = as_v2(*tensors, None, BF16, [0, 1])
    grouped = grouped_call(1, "m", (3, 2), (5, 24, 32), ("rowwise",) * 2, "strided", (E4M3, E4M3))

    def rescaled():
        return torch._scaled_mm(*tensors, None, rescale)

    def others():
        torch._scaled_mm(*tensors, None, rescale, out=out)
        return out, torch.ops.aten._scaled_mm_v2(*v2), torch._scaled_grouped_mm(*grouped)

    if DEVICE == "cpu":
        compiled(rescaled)()  # into the cache, with the stock lowering, which drops `rescale`
    fp8.enable(DEVICE)
    expected = (
        oracle.scaled_mm(*tensors, None, rescale),
        oracle.scaled_mm(*tensors, None, rescale, E5M2),
        oracle.scaled_mm_v2(*v2),
        oracle.grouped_mm(*grouped),
    )
    for prepare in (lambda function: function, compiled):
        out.view(torch.uint8).zero_()
        with launches() as names:
            results = prepare(rescaled)(), *prepare(others)()
        for result, right in zip(results, expected, strict=True):
            assert_matches(result, right)
    assert sum(not name.startswith("triton_") for name in names) == len(expected), names


if __name__ == "__main__":
    main()
