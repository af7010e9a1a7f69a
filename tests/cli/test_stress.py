"""`stress` passes on sound kernels, and each of its checks fails on the fault that it is for."""

import itertools
import re
import shlex

import pytest
import torch

from tests import processes
from tests.devices import DEVICE, set_target
from torch_fp8_ascend.cli import main
from torch_fp8_ascend.ops import overrides
from torch_fp8_ascend.runtime import gemm_execution

TINY = "--calls=128", "--leak-calls=20", "--rounds=2", "--elements=1000"


@pytest.fixture
def stress(capsys, monkeypatch):
    set_target(monkeypatch, cores=4)

    def stress(*parts):
        code = main(["stress", f"--device={DEVICE}", "--jobs=0", *TINY, "--only", *parts])
        return code, capsys.readouterr().out

    return stress


def after_each_gemm(monkeypatch, fault):
    stock = overrides.scaled_mm

    def faulty(*args):
        fault(result := stock(*args))
        return result

    monkeypatch.setattr(overrides, "scaled_mm", faulty)


@pytest.mark.host
def test_each_check_passes(stress):
    parts = "random:0", "random:57", "random:107", "threads:4", "repeats:5", "ragged:23"
    code, output = stress(*parts, "experts", "huge")
    assert code == 0 and len(re.findall(r"^\w+ +ok ", output, re.MULTILINE)) == 6, output


@pytest.mark.double
@pytest.mark.parametrize(
    ("fault", "part"), [("fp8-dot", "repeats:0"), ("cast", "ragged:27"), ("division", "ragged:24")]
)
def test_a_faulty_chip_fails(stress, monkeypatch, fault, part):
    monkeypatch.setattr("npu_double.kernels.faults", {fault})
    code, output = stress(part)
    assert code == 1 and "elements are wrong" in output


@pytest.mark.host
@pytest.mark.parametrize("part", ["random:0", "experts:0", "experts:1"])
def test_right_results_from_another_path_fail(stress, monkeypatch, part):
    monkeypatch.setenv("TORCH_FP8_ASCEND_FORCE", "torch")
    assert "our triton kernel did not run, but torch" in stress(part)[1]


@pytest.mark.host
def test_a_wrong_last_element_of_a_huge_result_fails(stress, monkeypatch):
    after_each_gemm(monkeypatch, lambda result: result[-1, -1].add_(64))
    assert "is wrong at or after row" in stress("huge:2")[1]


@pytest.mark.host
def test_a_last_bit_that_changes_fails(stress, monkeypatch):
    calls = itertools.count()
    after_each_gemm(monkeypatch, lambda x: x.view(torch.int32)[0, 0].add_(next(calls) // 2))
    assert "other bits" in stress("repeats:0")[1]


@pytest.mark.double
@pytest.mark.parametrize(
    ("leak", "name"),
    [
        (lambda result: result, "device bytes"),
        (lambda _: [[] for _ in range(3000)], "Python objects"),
        (lambda _: b"1" * 2**25, "host bytes"),
    ],
)
def test_a_leak_fails(stress, monkeypatch, leak, name):
    kept = []
    after_each_gemm(monkeypatch, lambda result: kept.append(leak(result)))
    monkeypatch.setattr("gc.collect", lambda: None)  # slow in a process that has run many tests
    assert re.search(f"calls took more .*{name}", stress("leaks:0")[1])


@pytest.mark.host
def test_a_write_past_a_buffer_fails(stress, monkeypatch):
    def run(*args):
        out, launches = stock(*args)
        if out.storage_offset():  # it has guards
            out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()
        return out, launches

    stock = gemm_execution.run
    monkeypatch.setattr(gemm_execution, "run", run)
    monkeypatch.setenv("TORCH_FP8_ASCEND_FORCE", "bytes")
    assert "1 bytes were written around" in stress("ragged:17")[1]


@pytest.mark.double
def test_a_crash_hides_no_other_part_and_says_how_to_repeat_it():
    """In a new process: this one's fork server may have started before the fault was set."""
    command = "stress", *TINY, "--jobs=1", "--seed=7", "--only", "repeats:0", "leaks:3"
    done = processes.run(
        processes.DOUBLE, "-m", "torch_fp8_ascend", *command, NPU_DOUBLE_FAULTS="crash"
    )
    output = done.stdout
    assert done.returncode == 1 and output.count("exit code -6") == 2
    repeat = shlex.split(re.search("repeat: (.*)", output)[1])
    assert repeat[4:8] == ["--device", "npu", "--seed", "7"]
    assert main([*repeat[3:], "--jobs=0"]) == 0  # this process has no fault


@pytest.mark.host
@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--only=nothing", "no check 'nothing'"),
        ("--only=threads:99", "parts 0 to"),
        ("--calls=0", "--calls must be 1 or more"),
    ],
)
def test_bad_arguments(capsys, argument, message):
    assert main(["stress", argument]) == 1 and message in capsys.readouterr().err
