"""A program on this release's public API. It must keep running, so never edit it."""

import contextlib
import io
import logging
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from torch.nn.functional import ScalingType

import torch_fp8_ascend as fp8

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16


def close(got, right, share=0.1):
    assert (got.detach().cpu().float() - right).norm() < share * right.norm()


def functions(device):
    x, w = torch.randn(5, 160), torch.randn(144, 160)
    for recipe in ("tensorwise", ScalingType.RowWise, "1x128", "128x128", "1x32"):
        a, scale_a = fp8.quantize(x=x.to(device), recipe=recipe, dtype=E5M2)
        b, scale_b, b_t, scale_t = fp8.quantize_with_transpose(x=w.to(device), recipe=recipe)
        close(fp8.dequantize(data=b_t, scale=scale_t, dtype=BF16), w.t())
        with fp8.record() as calls:
            out = torch._scaled_mm(a, b.t(), scale_a, scale_b.transpose(0, 1), out_dtype=BF16)
        close(out, x @ w.t())
        (call,) = calls
        assert (call.op, call.path) == ("aten._scaled_mm.default", "triton")
        assert all(isinstance(x, str) for x in (call.recipe, call.tile, call.reason))
    (a, scale_a), (b, scale_b) = (fp8.quantize(t.to(device), "rowwise") for t in (x, w))
    close(fp8.fp8fp8bf16_fast_gemv(x=a, w=b, x_scale=scale_a, w_scale=scale_b), x @ w.t())
    close(fp8.bf16fp8bf16_fast_gemv(x=x.to(device, BF16), w=b, w_scale=scale_b), x @ w.t())
    close(torch.ops.fp8_ascend.dequantize(a, scale_a, BF16), x)
    for name, value, path, word in (
        ("FORCE", "widened", "triton", "widened"),
        ("FORCE", "bytes", "triton", "bytes"),
        ("FORCE", "torch", "torch", ""),
        ("BACKEND", "triton", "triton", ""),
        ("STRICT", "1", "triton", ""),
    ):
        with (
            mock.patch.dict(os.environ, {f"TORCH_FP8_ASCEND_{name}": value}),
            fp8.record() as calls,
        ):
            close(torch._scaled_mm(a, b.t(), scale_a, scale_b.t(), out_dtype=BF16), x @ w.t())
        assert calls[0].path == path and word in calls[0].reason
    with mock.patch.object(logging.getLogger("torch_fp8_ascend"), "debug") as debug, fp8.record():
        fp8.quantize(x.to(device), "rowwise")
    assert debug.called
    try:
        torch._scaled_mm(a, b, scale_a, scale_b)
    except ValueError as error:
        assert isinstance(error, RuntimeError)
    else:
        raise AssertionError("bad input was taken")


def models(device, folder):
    def new():
        return torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Linear(48, 16))

    model, x = new(), torch.randn(3, 32)
    right = model(x).detach()
    fp8.nn.convert(
        model=model,
        recipe="rowwise",
        filter_fn=lambda module, name: name == "0",
        activations="static",
        calibrate=lambda model: model(x),
    )
    save_file(model.state_dict(), folder / "model.safetensors")
    close(fp8.nn.load_checkpoint(model=new(), path=folder).to(device)(x.to(device)), right)
    layer = fp8.nn.Linear(
        in_features=32, out_features=48, bias=True, device=device, dtype=None, activations="static"
    )
    layer.load_state_dict(model[0].state_dict())
    close(model[1](layer(x.to(device)).cpu()), right)


def commands(device, folder):
    def run(line):
        printed, code = io.StringIO(), 0
        with (
            mock.patch.object(sys, "argv", ["", *line.split()]),
            contextlib.redirect_stdout(printed),
        ):
            try:
                runpy.run_module("torch_fp8_ascend", run_name="__main__")
            except SystemExit as stop:
                code = stop.code
        assert not code, line
        return printed.getvalue()

    (folder / "config.json").write_text(
        '{"hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 16}'
    )
    options = f"--m 2 --recipes tensorwise --fast-accum --device {device}"
    assert "Saved in" in run(f"tune 2x16x16 {folder} {options}")
    counts = "--calls 2 --variants 1 --leak-calls 1 --rounds 1 --elements 1"
    options = f"--seed 1 --jobs 0 --timeout 60 --device {device}"
    assert "All passed" in run(f"stress --only random:0 {counts} {options}")
    assert all(flag in run("doctor --help") for flag in ("--json", "--timeout", "--only"))
    assert "--device" in run("demo --help")


def main(device):
    fp8.disable(device)
    with fp8.enable(device=device), tempfile.TemporaryDirectory() as folder:
        functions(device)
        models(device, Path(folder))
        commands(device, Path(folder))
