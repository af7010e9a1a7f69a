"""`tune`, and the cache files that it and the self-checks share with other processes."""

import json
import multiprocessing
import warnings

import pytest
import torch

import torch_fp8_ascend as fp8
from tests.compiling import compiled
from tests.devices import DEVICE, set_target
from tests.inputs import BF16, DEEPSEEK, gemm_inputs, grouped_call, randn
from torch_fp8_ascend.cli import main
from torch_fp8_ascend.diagnostics import timing
from torch_fp8_ascend.diagnostics.model_shapes import read_config
from torch_fp8_ascend.nn.scheme import Scheme
from torch_fp8_ascend.runtime import store, tuning
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches

pytestmark = pytest.mark.usefixtures("restart")
LLAMA = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
}


@pytest.fixture(autouse=True)
def no_self_checks(monkeypatch):
    set_target(monkeypatch, self_check=False)


def route(m, n=32, k=64, compile=False):
    call = *gemm_inputs(m, n, k), None, None, BF16
    with fp8.record() as notes:
        result = (compiled(lambda *x: torch._scaled_mm(*x)) if compile else torch._scaled_mm)(*call)
    assert_matches(result, oracle.scaled_mm(*call))
    return notes[-1]


def tune_with_winner(monkeypatch, shape, wins, recipe="rowwise"):
    """Gives the name of the rival that was made the fastest."""
    winners = []

    def race(device, rivals, inputs):
        winners.append([name for name in rivals if wins(name)][-1])
        return {name: 1.0 if name == winners[0] else 2.0 for name in rivals}

    with monkeypatch.context() as patch:
        patch.setattr(timing, "race", race)
        assert main(["tune", shape, "--recipes", recipe, "--device", DEVICE]) == 0
    return winners[0]


def test_a_real_run_is_used_by_the_next_process(restart, capsys):
    assert main(["tune", "12x32x64", "--recipes", "rowwise", "1x32", "--device", DEVICE]) == 0
    printed = capsys.readouterr()
    assert "2/2" in printed.err and "Saved in" in printed.out
    restart()
    assert "tune found it fastest" in route(5).reason
    assert "tune" not in route(17).reason + route(5, n=48).reason


def compressed(weights, inputs):
    sides = (x and {"type": "float", "num_bits": 8} | x for x in (weights, inputs))
    group = dict(zip(("weights", "input_activations"), sides, strict=True), targets=["Linear"])
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
DECLARED = {
    ("rowwise", "dynamic"): None,
    ("128x128", "dynamic"): compressed(BLOCKS, {"dynamic": True}),
    ("rowwise", "static"): compressed({"strategy": "channel"}, {"dynamic": False}),
    ("1x32", "weight_only"): compressed({"strategy": "group", "group_size": 32}, None),
    ("tensorwise", "static"): {"quant_method": "fp8", "activation_scheme": "static"},
}


@pytest.mark.parametrize(("recipe", "activations"), DECLARED)
def test_a_models_layers_take_the_tuned_path(monkeypatch, tmp_path, restart, recipe, activations):
    config = {"hidden_size": 160, "num_attention_heads": 1, "intermediate_size": 160}
    config["quantization_config"] = DECLARED[recipe, activations]
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}))
    monkeypatch.setattr(timing, "race", lambda device, rivals, _: dict.fromkeys(rivals, 1.0))
    assert main(["tune", str(tmp_path), "--m", "4", "--device", DEVICE]) == 0
    restart()
    layer = fp8.nn.Linear(160, 160, False, DEVICE, recipe=recipe, activations=activations)
    with fp8.record() as notes:
        layer(randn(4, 160, dtype=BF16))
    assert "tune found it fastest" in notes[-1].reason


def test_a_grouped_call_takes_the_tuned_path(monkeypatch, restart):
    winner = tune_with_winner(monkeypatch, "2x16x144x160", lambda x: x != "vendor", "128x128")
    restart()
    call = grouped_call(1, "m", (7, 9), (16, 144, 160), DEEPSEEK)
    with fp8.record() as notes:
        assert_matches(torch._scaled_grouped_mm(*call), oracle.grouped_mm(*call))
    assert notes[0].reason == f"tune found it fastest: {winner}"


@pytest.mark.parametrize("shape", ["1x1x99999999999999", f"16x{10**20}x16"])
def test_a_shape_too_large_costs_one_line(capsys, shape):
    assert main(["tune", shape, "--device", DEVICE]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("Cannot make the tensors of")


def test_the_winning_tile_serves_eager_and_compiled_code(monkeypatch, restart):
    before = route(5, compile=True).tile
    winner = tune_with_winner(monkeypatch, "16x32x64", lambda name: name != "vendor")
    restart()
    assert before != route(5).tile == route(5, compile=True).tile == winner.split()[1][:-1]


@pytest.mark.npu
def test_tuning_overrules_the_rule_for_the_vendor(monkeypatch, restart):
    tune_with_winner(monkeypatch, "16x32x64", lambda name: name == "vendor")
    tune_with_winner(monkeypatch, "512x32x64", lambda name: name != "vendor")
    restart()
    assert [route(m, compile=c).path for m in (9, 512) for c in (False, True)] == [
        *("vendor", "vendor", "triton", "template")
    ]
    monkeypatch.setenv("TORCH_FP8_ASCEND_BACKEND", "triton")
    assert route(9).path == "triton"


@pytest.mark.double
def test_an_untrusted_path_is_never_timed(monkeypatch, faults):
    set_target(monkeypatch, cores=1, self_check=True)
    faults.update(["fp8-dot", "vendor"])
    assert tune_with_winner(monkeypatch, "16x32x64", bool).startswith("widened")


def saved_file():
    path = tuning.store(torch.empty(0, device=DEVICE).device).path
    path.parent.mkdir(exist_ok=True)
    return path


def test_a_version_1_file_opens(restart):
    tile = {
        "cpu": "128x128x256, 2 stages, 1",
        "npu": "64x128x512, 2 stages, 1",
        "cuda": "64x64x128, 6 stages, 2",
    }
    entries = {
        "M<=16 N=32 K=64, e4m3 x e4m3, rowwise, exact": f"fp8 {tile[DEVICE]} a core",
        "M<=32 N=32 K=64, e4m3 x e4m3, rowwise, exact": "fp8 8x8x8, a tile that no table has",
    }
    saved_file().write_text(json.dumps({"version": 1, "scope": {}, "entries": entries}))
    restart()
    assert route(5).tile == tile[DEVICE].split(",")[0] and "cheapest" in route(20).reason


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"version": 1, "entr',
        b"\xff\xfe\x00",
        b"[]",
        b'{"version": 1, "entries": {"a": 3}}',
        None,
    ],
)
def test_a_bad_cache_costs_one_warning(monkeypatch, tmp_path, restart, content):
    set_target(monkeypatch, cores=1, self_check=True)
    if content is None:  # even root cannot make a folder inside a file
        (tmp_path / "torch_fp8_ascend").touch()
    else:
        saved_file().write_bytes(content)
    restart()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert route(5).path == route(5, k=33).path == "triton"
    assert sum("torch_fp8_ascend" in str(warning.message) for warning in caught) == 1


def write_many(number):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # as a half-written file would give
        for i in range(25):
            assert store.Store("test", {}).add({f"{number} {i}": "x" * 1000})


@pytest.mark.host
def test_eight_writers_lose_nothing():
    writers = [
        multiprocessing.get_context("fork").Process(target=write_many, args=(i,)) for i in range(8)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert {writer.exitcode for writer in writers} == {0}
    assert len(store.Store("test", {}).entries) == 8 * 25


@pytest.mark.host
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_models_shapes(tmp_path, encoding):
    config = {
        "text_config": LLAMA | {"head_dim": None},
        "quantization_config": {"weight_block_size": [128, 128]},
    }
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    shapes = [(64, 64), (32, 64), (128, 64), (96, 64), (192, 64), (64, 96)]
    assert read_config(tmp_path) == (shapes, [Scheme("128x128", "dynamic")])


@pytest.mark.host
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        (
            "opt",
            {"hidden_size": 64, "num_attention_heads": 4, "ffn_dim": 96, "word_embed_proj_dim": 64},
        ),
        ("falcon", {"hidden_size": 64, "num_attention_heads": 4}),
        (
            "falcon",
            {
                "hidden_size": 64,
                "num_attention_heads": 4,
                "num_kv_heads": 2,
                "new_decoder_architecture": True,
            },
        ),
        ("gpt2", {"n_embd": 64, "n_head": 4}),
        ("bloom", {"hidden_size": 64, "n_head": 4}),
    ],
)
def test_every_layer_of_other_families_is_among_the_shapes(tmp_path, family, sizes):
    from transformers import AutoConfig, AutoModel
    from transformers.pytorch_utils import Conv1D

    config = AutoConfig.for_model(family, num_hidden_layers=1, **sizes)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        modules = list(AutoModel.from_config(config).modules())
    layers = {x.weight.shape for x in modules if isinstance(x, torch.nn.Linear)}
    layers |= {x.weight.t().shape for x in modules if isinstance(x, Conv1D)}
    assert len(layers) > 2 and layers <= set(read_config(tmp_path)[0])


@pytest.mark.host
def test_deepseeks_shapes(tmp_path):
    ranks = {
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    sizes = {
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
    }
    (tmp_path / "config.json").write_text(json.dumps(ranks | sizes))
    attention = [(1536, 7168), (24576, 1536), (576, 7168), (32768, 512), (7168, 16384)]
    shapes, _ = read_config(tmp_path / "config.json")
    assert shapes[:5] == attention and (7168, 2048) in shapes


@pytest.mark.host
@pytest.mark.parametrize(
    ("work", "content", "message"),
    [
        ("16x4096", None, "neither a shape"),
        ("0x16x16", None, "must be 1 or more"),
        (".", None, "Cannot read config.json"),
        ("c.json", "{", "Cannot read c.json as JSON"),
        ("c.json", '{"n_embd": 768}', "must give num_attention_heads"),
    ],
)
def test_bad_work_is_refused_before_any_is_timed(
    monkeypatch, tmp_path, capsys, work, content, message
):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / work).write_text(content)
    assert main(["tune", "16x16x16", work]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.rglob("tuning*"))
