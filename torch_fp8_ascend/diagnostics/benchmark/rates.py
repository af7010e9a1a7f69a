"""Sets measured times beside the speed model's bounds, and judges the rates that it assumes.

A call that took t cannot have kept any pipe busy for longer than t. So each time gives a floor
for each pipe's rate, and no ceiling. Only the plain copy and the launch are measured directly.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch_fp8_ascend.diagnostics.benchmark.measure import Chip, Times

BOUNDS = Path(__file__).with_name("bounds.json")
# Shares of an assumed rate. The first leaves room for scaling a bound to another core count.
_BEYOND, _NEAR, _FAR_BELOW = 1.1, 0.8, 0.6
_LAUNCH_US, _LAUNCH_FACTOR = 5, 2  # backends/ascend/costs.py chooses forms by the first


class Verdict(NamedTuple):
    rate: str
    assumed: str
    seen: str
    finding: str


class Model:
    """The bounds for one kind of chip, scaled to the cores that this one has."""

    def __init__(self, chip: Chip, entry: dict[str, Any]) -> None:
        self.chip, self.cores, self._entry = chip, entry["cores"], entry

    def bound(self, name: str, times: Times) -> float | None:
        """In microseconds. None if the call took another path than the model's."""
        work = self._entry["works"][name]
        if work["path"] != times.path:
            return None
        hbm, whole = work["busy_us"]["HBM"], work["us"]
        # Where HBM is the limit, the number of cores does not matter.
        return whole if hbm == whole else max(hbm, self._scaled(whole))

    def verdicts(self, measured: Mapping[str, Times]) -> Iterator[Verdict]:
        bounded = {name: x for name, x in measured.items() if self.bound(name, x)}
        for pipe, (rate, assumed) in self._entry["rates"].items():
            shares = {name: self._busy(name, pipe) / x.ours for name, x in bounded.items()}
            if pipe == "HBM":
                shares["a plain copy"] = self.chip.copy_gb_per_s / self._entry["hbm_gb_per_s"]
            best = max(shares, key=shares.__getitem__, default=None)
            if best is None:
                yield Verdict(rate, assumed, "", "not tested: no call took the model's path")
            else:
                seen = f"{shares[best]:.0%}, in {best}"
                yield Verdict(rate, assumed, seen, _finding(shares[best], pipe == "HBM"))
        ratio = _LAUNCH_US / self.chip.launch_us
        finding = "holds" if 1 / _LAUNCH_FACTOR <= ratio <= _LAUNCH_FACTOR else _contradicted(ratio)
        yield Verdict("a launch", f"{_LAUNCH_US} us", f"{self.chip.launch_us:.1f} us", finding)

    def _busy(self, name: str, pipe: str) -> float:
        busy = self._entry["works"][name]["busy_us"][pipe]
        return busy if pipe == "HBM" else self._scaled(busy)

    def _scaled(self, microseconds: float) -> float:
        return microseconds * self.cores / self.chip.cores


def model_of(chip: Chip) -> Model | None:
    entry = json.loads(BOUNDS.read_bytes()).get(chip.name)
    return None if entry is None or chip.is_interpreted else Model(chip, entry)


def _finding(share: float, is_direct: bool) -> str:
    if share > _BEYOND or (is_direct and share < _FAR_BELOW):
        return _contradicted(share)
    return "holds" if share >= _NEAR else "not reached: it is lower, or something else limits"


def _contradicted(share: float) -> str:
    return f"CONTRADICTED: the chip is {'faster' if share > 1 else 'slower'}"
