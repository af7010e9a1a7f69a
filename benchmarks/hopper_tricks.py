"""Switches off one of Hopper's tricks, so that `benchmarks.compare` can time it alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch_fp8_ascend.backends.hopper import builder, launcher, mainloops, target
from torch_fp8_ascend.backends.target import Target

# Each trick, and a pattern for the rows that it is meant for.
ROWS = {
    "tma_load": "^(128 <|M >=)",
    "tma_store": "^M >=",
    "flatten": "^M >=.*fast",
    "tails": "^(128 <|M >=).*fast",
    "deferred": "^(M <=|128 <).*exact",
    "halves": "^M >=.*(exact|block)",
    "prefetching": "row-major",
    "swap": "^M <=",
    "pointers": "^M <=.*wise",
    "segmented": "along K",
    "division": "^quantise",
    "pdl": "M <= ",
    "launcher": "^host",
}
_TILES: dict[str, Callable[[Any], Any]] = {
    "tma_load": lambda x: replace(x, tma_load=False, tails=()),
    "tma_store": lambda x: replace(x, tma_store=False),
    "flatten": lambda x: replace(x, flatten=False),
    "tails": lambda x: replace(x, tails=()),
    "deferred": lambda x: replace(x, loop="portable") if x.loop == "deferred" else x,
    "halves": lambda x: None if "halves" in x.loop else x,
    "prefetching": lambda x: (
        replace(x, loop=x.loop[len("prefetching ") :] or "portable")
        if "prefetching" in x.loop
        else x
    ),
    "swap": lambda x: replace(x, swap=False),
    "pointers": lambda x: replace(x, tma_load=True) if x.swap else x,
}


def switch_off(trick: str) -> None:
    hopper: Any = target.Hopper
    tiles, refine, options = target.tiles, hopper.refine, hopper.template_options
    if trick in _TILES:
        target.tiles = lambda *args: tuple(filter(None, map(_TILES[trick], tiles(*args))))
    elif trick == "pdl":
        hopper.refine = lambda *args: replace(refine(*args), pdl=False)
        hopper.template_options = lambda *args: options(*args) | {"launch_pdl": False}
        hopper.template_entry = Target.template_entry
    elif trick == "segmented":
        mainloops.segmented_loop = builder.plain_loop
    elif trick == "launcher":
        vars(launcher).update(DirectReplay=launcher._DescriptorReplay)
    else:
        hopper.division = Target.division
