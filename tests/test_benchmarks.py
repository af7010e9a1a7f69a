"""The benchmarks' report, and that the manual gives the recorded results."""

import shutil

import pytest

from benchmarks import results
from benchmarks.__main__ import report
from benchmarks.results import Result
from tests.processes import ROOT

pytestmark = pytest.mark.host


def test_a_case_at_the_memory_limit_is_counted_and_left_out_of_the_mean(tmp_path):
    cases = [
        Result("a, b", "x", 1, 1.0, 2.0, 3.0, bandwidth_share=0.5, peak_memory=1.0),
        Result("a, b", "y", 1, 1.0, 8.0, 3.0, bandwidth_share=0.89, peak_memory=1.5),
        Result("a, b", "z", 1, 1.0, 0.5, 3.0, bandwidth_share=0.9),
        Result("refused", "x", 1, 1.0, None),
        Result("slow", "x", 1, 250.0, 1.0),
    ]
    results.write(cases, tmp_path / "cases.csv")
    assert results.table(results.read(tmp_path / "cases.csv")).splitlines()[2:] == [
        "| a, b | 4.00x | 2.00x | 3 | 1 | 3.00x | 1.50x |",
        "| refused | - | - | 1 | 0 | - | - |",
        "| slow | 0.004x | 0.004x | 1 | 0 | - | - |",
    ]


def test_the_manual_has_the_table_of_the_recorded_cases(tmp_path):
    folder = shutil.copytree(ROOT / "benchmarks" / "h100", tmp_path / "h100")
    table = report(folder, "machine").removeprefix("machine")
    assert table in (ROOT / "docs" / "performance.md").read_text()
    assert (folder / "roofline.png").read_bytes().startswith(b"\x89PNG")
