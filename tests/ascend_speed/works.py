"""The table's rows, and the calls that each makes. A work's bound is that of its worst case."""

from typing import NamedTuple

DEFAULT_SHAPE = "4096x4096x4096"
RAGGED_ROWS = 1100
DECODE_ROWS = 1, 16
BUFFERED = "fp8 256x128x128, 2 stages, 1 a core, no-limit buffers"
MX_LAYOUTS = "swizzled", "pairs", "plain"


class Case(NamedTuple):
    call: str  # a function in calls.py
    variant: str = ""
    rows: int | None = None  # in place of the shape's M

    def __str__(self):
        return ", ".join(filter(None, (self.call, self.variant, self.rows and f"M={self.rows}")))


class Work(NamedTuple):
    cases: list[Case]
    of: str = "cube"  # its bound is a share of the cube's peak, or of "HBM"'s bandwidth
    dot_scaled: bool = False  # whether the chip is taken to pass the self-check of `dot_scaled`
    tuned: str | None = None  # the path that `tune` is taken to have chosen


def _decode(*kinds):
    return [Case(*kind, rows=rows) for kind in kinds for rows in DECODE_ROWS]


_BLOCKS = "128x128", "1x32"
_WEIGHT_ONLY = [("weight_only", recipe) for recipe in ("tensorwise", "rowwise", "128x128", "1x32")]
_QUANTIZED = [("quantized", recipe) for recipe in ("tensorwise", "rowwise", "128x128", "1x32")]

WORKS = {
    "950": {
        "rowwise": Work([Case("quantized", "rowwise")]),
        "grouped": Work([Case("grouped")]),
        f"rowwise-{RAGGED_ROWS}": Work([Case("quantized", "rowwise", RAGGED_ROWS)]),
        f"grouped-{RAGGED_ROWS}": Work([Case("grouped", rows=RAGGED_ROWS)]),
        "block": Work([Case("quantized", "128x128")]),
        "block-tuned": Work([Case("quantized", "128x128")], tuned=BUFFERED),
        "mixed": Work([Case("mixed")]),
        "mx": Work([Case("mx", layout) for layout in MX_LAYOUTS]),
        "mx-native": Work([Case("mx_native")], dot_scaled=True),
        "quantize-mx": Work([Case("quantize", "1x32")], "HBM"),
        "decode": Work(_decode(*_QUANTIZED), "HBM", dot_scaled=True),
        "mlp-rowwise": Work([Case("mlp", "rowwise")]),
        "mlp-block": Work([Case("mlp", "128x128")]),
        "mlp-mx-native": Work([Case("mlp", "1x32 native")], dot_scaled=True),
        "mlp-decode": Work(
            [*_decode(("mlp", "128x128"), ("mlp", "1x32 native"), ("mlp", "rowwise"))],
            "HBM",
            dot_scaled=True,
        ),
        "experts-rowwise": Work([Case("experts", "rowwise dynamic")]),
        "experts-block": Work([Case("experts", "128x128 dynamic")]),
        "experts-mx": Work([Case("experts", "1x32 dynamic")]),
        "experts-mx-native": Work([Case("experts", "1x32 native")], dot_scaled=True),
        "experts-decode": Work([Case("experts", f"{x} dynamic", 16) for x in _BLOCKS], "HBM"),
        "experts-gradient": Work([Case("experts_gradient", "128x128")]),
    },
    "910B": {
        "rowwise": Work([Case("quantized", "rowwise")]),
        "block": Work([Case("fast_accum", "128x128")]),
        "weight-only": Work([Case(*kind) for kind in _WEIGHT_ONLY[1:3]]),
        "decode": Work(_decode(*_WEIGHT_ONLY), "HBM"),
        "experts-rowwise": Work([Case("experts", "rowwise weight_only")]),
        "experts-block": Work([Case("experts", "128x128 weight_only")]),
        "experts-mx": Work([Case("experts", "1x32 weight_only")]),
        "experts-decode": Work([Case("experts", "128x128 weight_only", 16)], "HBM"),
        "experts-gradient": Work([Case("experts_gradient", "128x128")]),
    },
}
