import runpy
import sys

import pytest

from tests.processes import ROOT


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs a script of examples/ and gives what it printed. A new process would cost more."""

    def run(name, *arguments):
        path = str(ROOT / "examples" / name)
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run
