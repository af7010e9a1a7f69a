"""Short ways to ask the call generator for a test's tensors, on the device under test."""

import contextlib
import contextvars
import itertools
import random

import torch
from torch.utils._pytree import tree_map_only

from tests.devices import DEVICE
from torch_fp8_ascend.testing import data
from torch_fp8_ascend.testing.buffers import BARE, Style, copied, placed
from torch_fp8_ascend.testing.formats import BF16, E4M3, E5M2, E8M0, FP4, FP16, FP32  # noqa: F401
from torch_fp8_ascend.testing.gemms import Gemms

OUTPUTS = (FP32, FP16, BF16, E4M3, E5M2)
PAIRS = ((E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (E5M2, E5M2))
PAIRINGS = [(a, b) for a in ("1x128", "128x128") for b in ("1x128", "128x128")]
MX, NV, DEEPSEEK = ("1x32", "1x32"), ("1x16", "1x16"), ("1x128", "128x128")
TENSORWISE, ROWWISE = 0, 1
# The bytes that a view leaves out are NaN.
STYLES = {
    "k_major": BARE,
    "mn_major": Style("columns", "odd", guards=False),
    "aligned_slice": Style("rows", "aligned"),
    "odd_offset": Style("rows", "odd"),
    "strided": Style("neither", "odd"),
}
LAYOUTS = (*STYLES, "expanded")

_device = contextvars.ContextVar("device", default=DEVICE)


@contextlib.contextmanager
def made_on(device):
    undo = _device.set(device)
    yield
    _device.reset(undo)


def rng():
    """It follows torch's seed, which each test sets."""
    return random.Random(int(torch.randint(2**62, ())))


def to_device(tree):
    return tree_map_only(torch.Tensor, lambda x: copied(x, _device.get()), tree)


def randn(*shape, dtype=FP32):
    return to_device(data.operand(dtype, shape, "normal", rng()))


def full(shape, value, dtype=FP32):
    return to_device(torch.full(shape, float(value)).to(dtype))


def scale(*shape):
    """Never 1, so that a lost one shows."""
    return to_device(torch.rand(shape) * 0.5 + 0.125)


CUBES_ORDER = "k_major", "mn_major"  # in which `dot_scaled` takes A and B as they are


def matrix(layout, rows, k, dtype):
    if layout == "expanded":
        return randn(1, k, dtype=dtype).expand(rows, k)
    return to_device(placed(data.operand(dtype, (rows, k), "normal", rng()), STYLES[layout], rng()))


def gemm_inputs(m, n, k, dtypes=(E4M3, E4M3), layouts=("k_major", "k_major")):
    """a, b and rowwise scales, as `torch._scaled_mm` takes them."""
    a, w = map(matrix, layouts, (m, n), (k, k), dtypes)
    return a, w.t(), scale(m, 1), scale(1, n)


def block_call(
    version, size, recipes, layout="strided", dtypes=(E4M3, E4M3), data="k_major", reverse=False
):
    """The arguments of v1 or v2 up to the scales. `data` may be a pair, for A and B."""
    orders = tuple(STYLES[x] for x in ((data, data) if isinstance(data, str) else data))
    styles = {"styles": orders, "style_rest": STYLES["mn_major"] if reverse else BARE}
    gemms = Gemms(*size, recipes, (layout,) * 2, "mm", version == 2, dtypes, **styles)
    return to_device(gemms.draw(rng(), "normal").args[: 4 * version])


def grouped_call(version, cut, sizes, size, recipes, layout="strided", dtypes=(E4M3, E4M3)):
    """Up to `offs`. `sizes` are the groups' along `cut`; `size` is the whole (M, N, K)."""
    groups = {"groups": len(sizes), "ends": tuple(itertools.accumulate(sizes)) if cut else ()}
    how = recipes, (layout,) * 2, cut or "stack", version == 2, dtypes
    gemms = Gemms(*size, *how, **groups, styles=(BARE, BARE), style_rest=BARE)
    return to_device(gemms.draw(rng(), "normal").args[: 4 * version + 1])


def meaning(scales, per_element):
    """Scales that a test has made itself, with what they mean for the oracle."""
    scales = to_device(scales)
    scales.per_element = per_element
    return scales


def as_v2(a, b, scale_a, scale_b, bias=None, out_dtype=None, *rest):
    """The arguments of `torch._scaled_mm_v2` for the same call."""
    labels = [[TENSORWISE if s.numel() == 1 else ROWWISE] for s in (scale_a, scale_b)]
    return a, b, [scale_a], labels[0], [], [scale_b], labels[1], [], bias, out_dtype, *rest
