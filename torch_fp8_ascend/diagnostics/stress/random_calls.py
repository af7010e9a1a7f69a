"""Random calls over recipes, types, strides and offsets agree with float64."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_fp8_ascend.diagnostics.stress.common import (
    Counts,
    Part,
    Run,
    Variant,
    draw,
    on_our_kernels,
)
from torch_fp8_ascend.testing import conversions
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.formats import BF16, E4M3, E5M2, FP4, FP16, FP32
from torch_fp8_ascend.testing.gemms import GROUPED, Form, Gemms

_Kind = Callable[[random.Random], Variant]


class _Scheme(NamedTuple):
    a: str
    b: str
    layout: str = "strided"
    fp4: bool = False


_WHOLE_K = [_Scheme(a, b) for a in ("rowwise", "tensorwise") for b in ("rowwise", "tensorwise")]
_SCHEMES = (
    *_WHOLE_K,
    *(_Scheme(a, b) for a in ("1x128", "128x128") for b in ("128x128", "1x128")),
    _Scheme("128x128", "128x128", "padded"),
    *(
        _Scheme("1x32", "1x32", layout, fp4)
        for fp4 in (False, True)
        for layout in ("pairs", "swizzled", "strided")
    ),
    *(_Scheme("1x16", "1x16", layout, True) for layout in ("swizzled", "strided")),
)
_WIDE, _FP8 = (FP32, FP16, BF16), (E4M3, E5M2)
# The spans of M, N and K.
_BANDS = {
    "decode": ((1, 17), (130, 520), (130, 470)),
    "short": ((1, 200), (2, 128), (2, 128)),
    "middling": ((17, 200), (130, 300), (130, 470)),
    "long": ((1, 80), (2, 64), (8192, 10240)),
    "large": ((400, 1100), (400, 1100), (130, 256)),
}


def parts(counts: Counts) -> list[Part]:
    """Each is one variant. The first 128 hold every recipe in every form."""
    each, rest = divmod(counts.calls, counts.variants)
    indices = range(min(counts.variants, counts.calls))
    return [
        functools.partial(_check, kind, each + (index < rest))
        for index, kind in zip(indices, itertools.cycle(kinds()))
    ]


def kinds() -> list[_Kind]:
    forms: tuple[Form, ...] = ("mm", "out", *GROUPED)
    return [
        *(
            functools.partial(_gemms, scheme, form)
            for scheme in _SCHEMES
            for form in forms
            if not (scheme.fp4 and form == "k") or scheme.layout == "swizzled"
        ),
        *(functools.partial(_gemms, x, "gemv") for x in _WHOLE_K),
        *(functools.partial(_conversions, *kind) for kind in conversions.KINDS),
        *(functools.partial(_gemms, x, "mm", band="large") for x in _SCHEMES[:6]),
        *(functools.partial(_gemms, x, "mm", band="long") for x in _SCHEMES[:5]),
    ]


def _check(kind: _Kind, calls: int, run: Run) -> int:
    variant = kind(run.rng)
    for index in range(calls):
        case = draw(variant, run, coarse=index % 2 == 0).on(run.device)
        with on_our_kernels():
            results = case()
        case.check(results)
    return calls


def _sizes(span: tuple[int, int], remainder: int) -> range:
    """Triton compiles anew for a size that divides by 16, so a variant keeps its remainders."""
    return range(span[0] + (remainder - span[0]) % 16, span[1], 16)


def _style(rng: random.Random, is_regular: bool) -> Style:
    if is_regular:
        return Style("rows", rng.choice(["none", "aligned"]))
    order: Any = rng.choice(["rows", "rows", "columns", "columns", "neither"])
    return Style(order, rng.choice(["none", "aligned", "odd"]))


def _gemms(scheme: _Scheme, form: Form, rng: random.Random, band: str = "") -> Gemms:
    # Half have the aligned, K-major operands that the fastest loads need.
    is_regular = rng.random() < (0.8 if band else 0.5)
    m, n, k = _BANDS[band or rng.choice(["decode", "short", "middling", "middling"])]
    k_remainder = 0 if is_regular else rng.randrange(0, 16, 2 if scheme.fp4 else 1)
    is_v2 = form != "gemv" and rng.random() < 0.5
    is_v2 |= scheme.a in ("1x32", "1x16") and scheme.layout == "strided"
    dtypes = (
        (FP4, FP4)
        if scheme.fp4
        else rng.choice([(E4M3, E4M3), *((a, b) for a in _FP8 for b in _FP8)])
    )
    finish: dict[str, Any] = {}
    if form != "gemv":
        finish = {
            "out": rng.choice(_WIDE + _WIDE + _FP8),
            "bias": rng.choice([None, None, *_WIDE]),
            "scale_result": not is_v2 and rng.random() < 0.5,
            "second_levels": (is_v2 and scheme.a == "1x16" and rng.random() < 0.5, False),
            "fast": rng.random() < 0.5,
        }
    elif scheme.a == "tensorwise":
        dtypes = BF16, dtypes[1]
    rows = _sizes(m, rng.randrange(16))
    return Gemms(
        rows if form in GROUPED else range(*m),
        _sizes(n, rng.choice([0, rng.randrange(16)])),
        _sizes(k, k_remainder)
        if not (scheme.fp4 and is_regular)
        else range(k[0] + -k[0] % 32, k[1], 32),
        (scheme.a, scheme.b),
        (scheme.layout, scheme.layout),
        form,
        is_v2,
        dtypes,
        groups=rng.randint(1, 6),
        styles=(_style(rng, is_regular), _style(rng, is_regular)),
        style_rest=_style(rng, False),
        **finish,
    )


def _conversions(op: str, recipe: str, rng: random.Random) -> conversions.Conversions:
    # A kernel is compiled for each power of two that a row's length rounds up to.
    k = 2 ** rng.randint(6, 12)
    return conversions.Conversions(
        op,
        recipe,
        _sizes((130, 256) if k <= 512 else (2, 64), rng.randrange(16)),
        _sizes((k // 2 + 1, k + 1), rng.choice([0, rng.randrange(16)])),
        rng.choice(_WIDE),
        rng.choice(_FP8),
        style=_style(rng, False),
    )
