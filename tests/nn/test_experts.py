"""The module. tests/ops checks the numbers of the function that it calls."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import torch_fp8_ascend as fp8
from tests.devices import DEVICE
from tests.nn.expected import ACTIVATIONS, RECIPES, raw, snapshot
from tests.nn.models import uneven

E, H, INNER = 3, 136, 40


def filled(recipe="128x128", activations="dynamic", act_fn="silu"):
    options = {"recipe": recipe, "activations": activations, "act_fn": act_fn}
    experts = fp8.nn.Experts(E, H, INNER, DEVICE, **options)
    state = experts.state_dict()
    for name, input_scale in ("w13", 0.03), ("w2", 0.2):
        pair = fp8.quantize(uneven(*state[name].shape) / 8, recipe)
        state[name], state[f"{name}_scale"] = pair
        if activations == "static":
            state[f"{name}_input_scale"] = torch.full((1, 1), input_scale)
    experts.load_state_dict(state)
    return experts, options


@pytest.mark.parametrize(
    "scheme", [("128x128", "dynamic", "silu"), ("rowwise", "static", "gelu_tanh")]
)
def test_it_is_fused_experts_of_its_buffers(scheme):
    (experts, options), x = filled(*scheme), uneven(4, H)
    ids = torch.tensor([[0, 2], [1, 0], [2, E], [2, 1]], device=DEVICE)
    routing = {"topk_weights": torch.rand(4, 2).to(DEVICE), "topk_ids": ids}
    right = fp8.fused_experts(x, **dict(experts.named_buffers()), **routing, **options)
    assert raw(experts(x, *routing.values())) == raw(right) and right.abs().amax(1).all()


@pytest.mark.parametrize(("recipe", "activations"), [*zip(RECIPES, ACTIVATIONS * 2, strict=False)])
def test_its_bits_survive_a_cast_a_move_and_a_file(tmp_path, recipe, activations):
    saved, options = filled(recipe, activations)
    before = snapshot(saved)
    save_file(saved.half().cpu().state_dict(), tmp_path / "experts.safetensors")
    loaded = fp8.nn.Experts(E, H, INNER, "meta", **options).to_empty(device=DEVICE)
    loaded.load_state_dict(load_file(tmp_path / "experts.safetensors"))
    assert snapshot(loaded) == before


def test_another_schemes_state_is_refused_whole():
    experts = filled()[0]
    before = snapshot(experts)
    with pytest.raises(RuntimeError, match=r"w13 was saved with .*'weight_only'"):
        experts.load_state_dict(filled(activations="weight_only")[0].state_dict())
    assert snapshot(experts) == before


def test_an_unknown_activation_function_is_refused():
    with pytest.raises(ValueError, match=r"act_fn must be .* but got 'swiglu'"):
        fp8.nn.Experts(E, H, INNER, act_fn="swiglu")
