"""The benchmarks' report, and that the manual gives the recorded results."""

import functools
import shutil

import pytest

from benchmarks import generation, host, results, timing
from benchmarks.__main__ import main, report
from benchmarks.results import Result
from tests.processes import ROOT

pytestmark = pytest.mark.host


def test_a_case_at_the_memory_limit_counts_for_the_worst_and_not_for_the_mean(tmp_path):
    cases = [
        Result("a, b", "stock", "x", 1, 2.0, 1.0, 2.0, 3.0, bandwidth_share=0.5, peak_memory=1.0),
        Result("a, b", "stock", "y", 1, 8.0, 1.0, 2.0, 3.0, bandwidth_share=0.89, peak_memory=1.5),
        Result("a, b", "stock", "z", 1, 0.5, 1.0, 2.0, 3.0, bandwidth_share=0.9),
        Result("a, b", "DeepGEMM", "z", 1, 0.5, 1.0, 1.0, bandwidth_share=0.9),
        Result("refused", "stock", "x", 1, None, 1.0, 1.0),
        Result("slow", "stock", "x", 1, 1.0, 250.0, 250.0),
    ]
    for part in cases[:2], cases[2:]:
        results.append(tmp_path / "cases.csv", part, "job", "machine", "source")
    assert results.table(results.read(tmp_path / "cases.csv")).splitlines()[2:] == [
        "| a, b | stock | 4.00x | 0.50x | 2.00x | 0.25x | 3 | 1 | 3.00x | 1.50x |",
        "| a, b | DeepGEMM | 0.50x | 0.50x | 0.50x | 0.50x | 1 | 0 | - | - |",
        "| refused | stock | - | - | - | - | 1 | 0 | - | - |",
        "| slow | stock | 0.004x | 0.004x | 0.004x | 0.004x | 1 | 0 | - | - |",
    ]


def test_a_run_resumes_and_refuses_figures_of_other_code(monkeypatch, tmp_path):
    def job(name):
        ran.append(name)
        if ran == ["first", "second"]:
            raise RuntimeError("the card was lost")
        yield Result(name, "stock", "x", 1, 2.0, 1.0, 1.0)

    ran, jobs = [], {name: functools.partial(job, name) for name in ("first", "second")}
    monkeypatch.setattr(host, "jobs", lambda: jobs)
    monkeypatch.setattr(timing, "stamp", lambda: ("card", "one"))
    monkeypatch.setattr("sys.argv", ["", "--only", "host", "--out", str(tmp_path)])
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with pytest.raises(SystemExit, match="tries them again: host second"):
        main()
    main()
    assert ran == ["first", "second", "second"]
    assert [x.work for x in results.read(tmp_path / "cases.csv")] == ["first", "second"]
    monkeypatch.setattr(timing, "stamp", lambda: ("card", "two"))
    with pytest.raises(SystemExit, match="other code"):
        main()


def test_the_manual_has_the_tables_of_the_recorded_cases(tmp_path):
    folder = shutil.copytree(ROOT / "benchmarks" / "recorded", tmp_path / "recorded")
    manual = (ROOT / "docs" / "performance.md").read_text()
    machine, *tables = report(folder).split("\n\n")
    assert machine in manual and all(table in manual for table in tables)
    assert generation.table(folder / "generation.csv") in manual
    assert len({x.source for x in results.read(folder / "cases.csv")}) == 1
    assert (folder / "roofline.png").read_bytes().startswith(b"\x89PNG")
