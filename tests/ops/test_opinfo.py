"""Every OpInfo, on whichever device this process tests."""

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_device_type import (
    OpDTypes,
    instantiate_device_type_tests,
    ops,
)
from torch.testing._internal.common_utils import TestCase
from torch.utils._pytree import tree_leaves

from tests.comparing import opcheck
from tests.devices import DEVICE, launches
from tests.inputs import E4M3, FP32, full
from tests.opinfos import op_db, own_op_db
from torch_fp8_ascend.testing.formats import assert_matches, values


def call(function, sample, **more):
    return function(sample.input, *sample.args, **sample.kwargs | more)


dense = [op for op in op_db if op.supports_out]


def has_work(op, sample, result):
    return result.numel() > 0 and (sample.input.numel() > 0 or op not in dense)


class TestOps(TestCase):
    @ops(op_db)
    def test_matches_float64(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            with launches() as kernels:
                result = call(op, sample)
            assert_matches(result, call(op.ref, sample))
            assert result.is_contiguous() and result.device == sample.input.device
            assert len(kernels) == has_work(op, sample, result)

    @ops(dense, allowed_dtypes=[E4M3])
    def test_out(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            expected = call(op.ref, sample)
            for shape in (expected.value.shape, (0,)):
                out = full(shape, "nan", expected.dtype)
                with launches() as kernels:
                    assert call(op, sample, out=out) is out
                assert_matches(out, expected)
                assert len(kernels) == has_work(op, sample, out)

    @ops(own_op_db)
    def test_our_own_ops_match_float64(self, device, dtype, op):
        for sample in op.sample_inputs(device, dtype):
            with launches() as kernels:
                results = tree_leaves(call(op, sample))
            right = call(op.ref, sample)
            for result, expected in zip(
                results, right if type(right) is list else [right], strict=True
            ):
                assert_matches(result, expected)
            assert bool(kernels) == bool(sample.input.numel() and results[0].numel())
        opcheck(getattr(torch.ops.fp8_ascend, op.name).default, sample.input, *sample.args)

    @ops(op_db + own_op_db, dtypes=OpDTypes.none)
    def test_samples_are_on_the_device_asked_for(self, device, op):
        dtype = min(op.dtypes, key=str)
        samples = [
            *op.sample_inputs("meta", dtype),
            next(iter(op.error_inputs("meta"))).sample_input,
        ]
        leaves = tree_leaves([(x.input, x.args, x.kwargs) for x in samples])
        assert {x.device.type for x in leaves if torch.is_tensor(x)} == {"meta"}

    @ops(op_db + own_op_db, dtypes=OpDTypes.none)
    def test_errors_come_before_any_write(self, device, op):
        for bad in op.error_inputs(device):
            with launches() as kernels:
                with self.assertRaisesRegex(bad.error_type, bad.error_regex) as caught:
                    call(op, bad.sample_input)
                out = full((3, 5), 7, torch.bfloat16)
                if op.supports_out:
                    with self.assertRaises(bad.error_type):
                        call(op, bad.sample_input, out=out)
            assert isinstance(caught.exception, RuntimeError)
            assert not kernels and out.shape == (3, 5) and (values(out) == 7).all()

    @ops(op_db, allowed_dtypes=[E4M3])
    def test_opcheck(self, device, dtype, op):
        overload = getattr(torch.ops.aten, op.name).default
        samples = list(op.sample_inputs(device, dtype))
        for sample in samples:
            arguments = (sample.input, *sample.args), sample.kwargs
            torch.library.opcheck(overload, *arguments, test_utils="test_faketensor")
        for sample in (samples[1], samples[-1]):
            opcheck(overload, sample.input, *sample.args, **sample.kwargs)

    @ops(dense, allowed_dtypes=[E4M3])
    def test_pytorchs_own_samples(self, device, dtype, op):
        theirs = [x for x in common_methods_invocations.op_db if x.name == f"torch.{op.name}"]
        samples = [sample for x in theirs for sample in x.sample_inputs(device, dtype)]
        if op.name == "_scaled_mm_v2":  # on CUDA they include block scales: see test_blocks.py
            samples = [sample for sample in samples if int(sample.args[2][0]) in (0, 1)]
        assert samples
        for sample in samples:
            # Their FP8 outputs all saturate, which would hide any error.
            for more in ({}, {"out_dtype": FP32}) if op.name == "_scaled_mm" else ({},):
                with launches() as kernels:
                    assert_matches(call(op, sample, **more), call(op.ref, sample, **more))
                assert len(kernels) == 1


instantiate_device_type_tests(TestOps, globals(), only_for=DEVICE)
