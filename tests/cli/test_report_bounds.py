"""The bounds that `report` ships agree with the speed model. `make report-bounds` rewrites them."""

import json

import pytest

from tests.ascend_speed.rates import CHIPS
from tests.ascend_speed.report import read_floors
from tests.cli.bounds import assumed_rates
from torch_fp8_ascend.diagnostics.benchmark.calls import SIZE, WORKS
from torch_fp8_ascend.diagnostics.benchmark.rates import BOUNDS

pytestmark = pytest.mark.host

SHIPPED = json.loads(BOUNDS.read_bytes())
# The calls that `make ascend-speed` also bounds, with its names for them.
ROWS = {
    "950": {"rowwise": "rowwise", "128x128": "block", "e5m2 x e4m3": "mixed", "grouped": "grouped"},
    "910B": {"rowwise": "rowwise", "128x128": "block"},
}


@pytest.mark.parametrize("name", CHIPS)
def test_the_shipped_bounds_are_the_models(name):
    chip, shipped = CHIPS[name], SHIPPED[f"Ascend {name}"]
    assert list(shipped["works"]) == list(WORKS), "run make report-bounds"
    assert (shipped["cores"], shipped["rates"]) == (chip.cores, assumed_rates(chip))
    ideal = chip.microseconds(SIZE**3 / chip.cores / chip.macs(chip.fastest_bits))
    for work, row in ROWS[name].items():
        above_floor = 100 * ideal / shipped["works"][work]["us"] - read_floors()[name, row]
        assert 0 <= above_floor <= 1, f"{work}: run make report-bounds"
