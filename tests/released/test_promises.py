"""Each folder here holds a program on a release's API, and files that the release wrote."""

import json
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import torch_fp8_ascend as fp8
from tests.devices import DEVICE, ON_DOUBLE, set_target
from tests.inputs import BF16, randn
from tests.nn import expected
from tests.runtime.conftest import restart  # noqa: F401
from torch_fp8_ascend.backends.ascend.target import ascend_910b
from torch_fp8_ascend.runtime import environment
from torch_fp8_ascend.testing.formats import assert_matches

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/program.py"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
pytestmark = pytest.mark.usefixtures("restart")


@each_release
def test_a_program_on_its_api_runs(monkeypatch, release):
    set_target(monkeypatch, self_check=False)
    runpy.run_path(str(release / "program.py"))["main"](DEVICE)


@each_release
def test_its_weights_open_whole_and_mean_the_same(release):
    stored, then = (load_file(release / f"{name}.safetensors") for name in ("weights", "outputs"))
    wide = torch.nn.ModuleList(torch.nn.Linear(136, 6, dtype=BF16) for _ in then["outputs"])
    layers, x = fp8.nn.load_checkpoint(wide, release / "weights.safetensors"), then["x"].to(DEVICE)
    assert expected.snapshot(layers) == {name: expected.raw(x) for name, x in stored.items()}
    assert layers.load_state_dict(stored).missing_keys == []
    for layer, output in zip(layers.to(DEVICE), then["outputs"], strict=True):
        for result in output, layer(x):
            assert_matches(result, expected.of_layer(layer, x))


def tuning_files():
    """Those of this rig's chips."""
    paths = sorted(path for release in RELEASES for path in release.glob("tuning-*.json"))
    chips = {path: json.loads(path.read_bytes())["scope"]["chip"] for path in paths}
    own = "Ascend" if ON_DOUBLE else "interpreter" if DEVICE == "cpu" else "no other"
    return [pytest.param(path, chip, id=chip) for path, chip in chips.items() if own in chip]


@pytest.mark.parametrize(("path", "chip"), tuning_files())
def test_every_entry_of_its_tuning_file_is_followed(monkeypatch, tmp_path, path, chip):
    set_target(monkeypatch, ascend_910b(20) if "910" in chip else None, self_check=False)
    monkeypatch.setattr(environment, "chip", lambda device: chip)
    (tmp_path / "torch_fp8_ascend").mkdir()
    shutil.copy(path, tmp_path / "torch_fp8_ascend")
    for key, name in json.loads(path.read_bytes())["entries"].items():
        m, n, k = map(int, re.findall(r"=(\d+)", key))
        recipes = key.split(", ")[2].split(" by ")
        a, scale_a = fp8.quantize(randn(m, k), recipes[0])
        w, scale_w = fp8.quantize(randn(n, k), recipes[-1])
        with fp8.record() as notes:
            torch._scaled_mm(a, w.t(), scale_a, scale_w.transpose(0, 1), out_dtype=BF16)
        assert notes[0].reason == f"tune found it fastest: {name}"
