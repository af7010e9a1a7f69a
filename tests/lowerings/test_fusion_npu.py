"""The rewrites that only an NPU needs: GELU, and float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from tests import recipes
from tests.comparing import assert_same_bits
from tests.compiling import compiled, count_launches
from tests.inputs import BF16, DEVICE, E4M3, FP32, full, gemm_inputs, randn, scale
from torch_fp8_ascend.testing.formats import values

pytestmark = pytest.mark.npu


@pytest.mark.parametrize("device_has_only_tanh", [False, True])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_fused_gelu_is_the_devices_own(approximate, device_has_only_tanh):
    """A 950 computes erf whatever `use_compatible_impl` says. Earlier chips do not."""

    def layer(*tensors):
        return F.gelu(torch._scaled_mm(*tensors, out_dtype=FP32), approximate=approximate)

    def tanh_form(x, approximate="none"):
        return F.gelu(x.cpu(), approximate="tanh").to(x.device)

    tensors = gemm_inputs(24, 48, 80)
    with torch.library._scoped_library("aten", "IMPL") as library:
        if device_has_only_tanh:
            library.impl("gelu", tanh_form, "PrivateUse1", allow_override=True)
        with torch._inductor.config.patch(force_disable_caches=True):
            result, count = count_launches(layer, *tensors)
        # The two forms differ by up to 5e-4.
        np.testing.assert_allclose(values(result), values(layer(*tensors)), rtol=1e-5, atol=1e-6)
    assert count == 1


@pytest.mark.parametrize("quantize", [recipes.torchao_training, recipes.float64_division])
@pytest.mark.parametrize("m", [8, 40])
def test_no_float64_is_left(quantize, m):
    def layer(x, *weights):
        return recipes.linear(quantize(x, True), *weights)

    _, (code,) = run_and_get_code(
        compiled(layer), randn(m, 64), randn(48, 64, dtype=E4M3), scale(1)
    )
    source = "\n".join(line for line in code.splitlines() if not line.lstrip().startswith("#"))
    assert "float64" not in source and "fp64" not in source


@pytest.mark.parametrize("inverted", [True, False])
def test_the_fp32_form_has_float64s_bits_for_every_bf16_amax(inverted):
    def layer(amax, a, b, one):
        floored = amax.double().clamp(min=1e-12)
        scales = (448.0 / floored if inverted else floored / 448).float()
        return scales, torch._scaled_mm(a, b, one, one)

    every = torch.arange(2**15, dtype=torch.int16).view(BF16).float()
    floor = torch.tensor([1e-12] * 3).nextafter(torch.tensor([0, 1e-12, 1]))
    amax = torch.cat([every, floor, torch.rand(10000) * 100])
    call = amax.to(DEVICE), *gemm_inputs(16, 16, 16)[:2], full((1,), 1)
    (scales, _), (code,) = run_and_get_code(compiled(layer), *call)
    assert_same_bits(scales, layer(*call)[0])
    assert "tl.float64" not in code
