"""`make ascend-speed` fails when a bound drops."""

import json

import pytest

from tests.ascend_speed import report
from tests.ascend_speed.__main__ import main
from tests.ascend_speed.bounds import Bound
from tests.ascend_speed.works import WORKS

pytestmark = pytest.mark.host


def test_every_work_has_a_floor():
    assert set(report.read_floors()) == {(chip, work) for chip in WORKS for work in WORKS[chip]}


@pytest.mark.parametrize(
    ("floors", "code"), [({("950", "mx"): 35}, 0), ({("950", "mx"): 35.1}, 1), ({}, 1), (None, 0)]
)
def test_exit_code(floors, code):
    assert report.summarise({("950", "mx"): 35.0}, set(), floors) == code


@pytest.mark.parametrize(
    ("planned", "hbm", "strayed"), [(76, 0, True), (78, 0, False), (131, 0, True), (9, 100, False)]
)
def test_a_tile_cost_is_held_to_its_bound(planned, hbm, strayed):
    found = [Bound(5, {"HBM": 5}), Bound(100, {"HBM": hbm})]
    assert report.misplanned({"planned_cycles": planned}, found) == strayed


def test_the_command_fails_below_a_floor_and_keeps_its_evidence(tmp_path, monkeypatch, capsys):
    (tmp_path / "floors.csv").write_text("chip,work,floor\n950,rowwise,100\n")
    monkeypatch.setattr(report, "FLOORS", tmp_path / "floors.csv")
    assert main(["--chip", "950", "--work", "rowwise", "--output", str(tmp_path)]) == 1
    assert "FAIL: below its floor" in capsys.readouterr().out
    header, row = (tmp_path / "ascend-speed.csv").read_text().splitlines()
    assert header == "chip,work,percent" and row.startswith("950,rowwise,")
    (folder,) = (tmp_path / "ascend-speed/950/rowwise").iterdir()
    launches = json.loads((folder / "call.json").read_text())["launches"]
    assert len(list(folder.glob("*.mlir"))) == len(launches) > 0
