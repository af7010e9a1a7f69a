"""`report`: its file, and what it makes of a chip's times."""

import json
import re

import pytest

from torch_fp8_ascend.cli import main, report
from torch_fp8_ascend.diagnostics import probes
from torch_fp8_ascend.diagnostics.benchmark import measure
from torch_fp8_ascend.diagnostics.benchmark.calls import WORKS
from torch_fp8_ascend.diagnostics.benchmark.measure import Chip, Times
from torch_fp8_ascend.diagnostics.benchmark.rates import BOUNDS
from torch_fp8_ascend.diagnostics.probes import Outcome

MODEL = json.loads(BOUNDS.read_bytes())["Ascend 950"]["works"]
AS_ASSUMED = Chip("Ascend 950", 36, False, copy_gb_per_s=1500, launch_us=4)


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def written(*arguments):
        return main(["report", *arguments]), (tmp_path / "fp8-report.md").read_text()

    return written


@pytest.fixture
def timed_as(written, monkeypatch):
    """The report of a chip on which each call takes some multiple of its bound."""

    def timed_as(chip, multiple, **outcomes):
        def in_child(seconds, function, device_type, cache, name=None):
            if function is measure.chip:
                return Outcome("ok", value=chip)
            times = Times(MODEL[name]["path"], MODEL[name]["us"] * multiple, 111.0, 222.0)
            return outcomes.get(name, Outcome("ok", value=times))

        monkeypatch.setattr(report, "in_child", in_child)
        return written("--only", "speed")

    return timed_as


def row(text, name):
    return re.split(" {2,}", re.search(f"(?m)^{name}  +(.*)", text)[1])


@pytest.mark.double
def test_on_the_double_every_step_runs_and_the_times_are_disowned(written, monkeypatch):
    monkeypatch.setattr(probes, "PROBES", probes.PROBES[:1])
    monkeypatch.setattr(report, "_STRESS_PARTS", report._STRESS_PARTS[:1])
    monkeypatch.setattr(report, "_STRESS_COUNTS", {"calls": 128})
    monkeypatch.setattr(report, "WORKS", ["decode"])
    code, text = written()
    assert code == 0 and text.endswith("Every step passed.\n"), text
    assert "Our ops are right on npu." in text and "All passed on npu" in text
    assert "THESE TIMES MEAN NOTHING" in text and "assumed" not in text
    *times, bound, path = row(text, "decode")
    assert min(map(float, times)) > 0 and bound == "-" and "cheapest tile" in path


@pytest.mark.host
def test_a_chip_that_meets_its_bounds_contradicts_nothing(timed_as):
    code, text = timed_as(AS_ASSUMED, 1.05)
    bound = MODEL["rowwise"]["us"]
    assert row(text, "rowwise")[:4] == [f"{bound * 1.05:.1f}", "111.0", "222.0", f"{bound:.1f}"]
    assert code == 0 and "CONTRADICTED" not in text and "MEAN NOTHING" not in text
    assert row(text, "reads from L2")[::2] == ["100 bytes a cycle", "holds"]


@pytest.mark.host
@pytest.mark.parametrize(
    ("changes", "multiple", "rate", "finding"),
    [
        ({}, 0.8, "the cube's clock", "CONTRADICTED: the chip is faster"),
        ({}, 2, "the cube's clock", "not reached"),  # a slow kernel proves no rate wrong
        ({"cores": 18}, 2, "the cube's clock", "holds"),
        ({"copy_gb_per_s": 2400}, 1, "HBM", "CONTRADICTED: the chip is faster"),
        ({"copy_gb_per_s": 800}, 2, "HBM", "CONTRADICTED: the chip is slower"),
        ({"copy_gb_per_s": 800}, 1, "HBM", "holds"),  # the decode reached it
        ({"launch_us": 30}, 1, "a launch", "CONTRADICTED: the chip is slower"),
    ],
)
def test_what_the_times_say_of_a_rate(timed_as, changes, multiple, rate, finding):
    text = timed_as(AS_ASSUMED._replace(**changes), multiple)[1]
    assert row(text, rate)[-1].startswith(finding)


@pytest.mark.host
def test_another_path_has_no_bound_and_is_no_evidence(timed_as):
    elsewhere = Outcome("ok", value=Times("plain torch ops", 1.0))
    text = timed_as(AS_ASSUMED, 1, **dict.fromkeys(WORKS, elsewhere))[1]
    assert row(text, "rowwise") == ["1.0", "-", "-", "-", "plain torch ops"]
    assert "CONTRADICTED" not in text and "not tested" in text


@pytest.mark.host
def test_a_failure_is_one_row_with_no_name_in_it(timed_as, monkeypatch):
    monkeypatch.setenv("HOME", "/data/ada")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr("platform.node", lambda: "rack7.lab.example")
    detail = "/data/ada/env/k.so: ada@rack7, on rack7.lab.example"
    code, text = timed_as(AS_ASSUMED, 1, MX=Outcome("crash", detail))
    assert row(text, "MX") == ["crash: .../k.so: USER@HOST, on HOST"]
    assert code == 1 and text.endswith("Failed: speed.\n") and row(text, "grouped")


@pytest.mark.host
def test_no_file_is_overwritten(written, tmp_path, capsys):
    (tmp_path / "fp8-report.md").write_text("mine")
    assert written() == (1, "mine") and "File exists" in capsys.readouterr().err
    assert written("--output=none/x.md")[0] == 1 and "No such file" in capsys.readouterr().err
