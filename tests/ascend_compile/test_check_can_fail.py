"""Each rule of `make ascend-check` rejects a kernel that breaks it."""

import pytest

from tests.ascend_compile.check import check
from tests.ascend_compile.rig import A910B, A950, compile_all

pytestmark = pytest.mark.host

SOURCE = """
@triton.jit
def gemm(a, b, out, K, step):
    m, n, k = tl.arange(0, {rows}), tl.arange(0, 256), tl.arange(0, 128)
    acc = tl.zeros(({rows}, 256), tl.float32)
    for k0 in range(0, K, 128):
        x = tl.load(a + {a_rows}[:, None] * K + (k0 + k[None, :]){a_step})
        w = tl.load(b + n[:, None] * K + (k0 + k[None, :]))
        acc = tl.dot(x{cast}, tl.trans(w{cast}), acc)
    tl.store(out + m[:, None] * 256 + n[None, :], (acc * 2).to(tl.bfloat16))
"""


def job(b="*fp8e4nv", **changes):
    parts = {"rows": 16, "a_rows": "m", "a_step": "", "cast": ""} | changes
    signature = {"a": "*fp8e4nv", "b": b, "out": "*bf16", "K": "i32", "step": "i32"}
    return {
        "name": "probe",
        "source": SOURCE.format(**parts),
        "function": "gemm",
        "signature": signature,
        "constants": {},
        "samples": {},
        "native": True,
    }


CASES = [
    (job(), "native FP8"),
    (job(rows=512), "overflow"),
    (job(b="*fp8e5"), "a mixed dot is not upcast"),
    (job(cast=".to(tl.bfloat16)"), "misses the native FP8 routine"),
    (job(a_step=" * step"), "an operand detours through UB"),
    (job(a_rows="(m * m % step)"), "an access became a scalar loop"),
    (job() | {"bytes": True}, "its IR holds an FP8 type"),
]


def test_verdicts(capsys):
    assert check([kernel for kernel, _ in CASES]) == 1
    rows = capsys.readouterr().out.split("\nprobe")[1:]
    for number, (row, (_, verdict)) in enumerate(zip(rows, CASES, strict=True)):
        assert verdict in row and ("FAIL" in row) == (number > 0), row


def test_an_argument_of_1_is_compiled_as_a_constant(capsys):
    assert check([job(a_step=" * step") | {"samples": {"step": 1}}]) == 0
    assert "native FP8" in capsys.readouterr().out


def test_the_910b_refuses_fp8(capsys):
    assert check([job()], A910B) == 1
    assert "does not compile" in capsys.readouterr().out


MX_SOURCE = """
@triton.jit
def multiply(x, codes_x, w, codes_w):
    return tl.dot_scaled(x, codes_x, "e4m3", w, codes_w, "{format_b}")

@triton.jit
def gemm(a, b, out, codes):
    m, n, k, c = tl.arange(0, 32), tl.arange(0, 64), tl.arange(0, 128), tl.arange(0, 4)
    x, w = tl.load(a + m[:, None] * 128 + k[None, :]), tl.load(b + k[:, None] * 64 + n[None, :])
    codes_x = tl.load(codes + m[:, None] * 4 + c[None, :])
    codes_w = tl.load(codes + 128 + n[:, None] * 4 + c[None, :])
    tl.store(out + m[:, None] * 64 + n[None, :], multiply(x, codes_x, w, codes_w))
"""


def mx_job(format_b, b):
    signature = {"a": "*fp8e4nv", "b": b, "out": "*fp32", "codes": "*u8"}
    return job() | {"source": MX_SOURCE.format(format_b=format_b), "signature": signature}


def test_dot_scaled_in_a_helper_is_judged_as_a_dot_is(capsys):
    assert check([mx_job("e4m3", "*fp8e4nv"), mx_job("e5m2", "*fp8e5")]) == 1
    same, mixed = capsys.readouterr().out.split("\nprobe")[1:]
    assert "native FP8" in same and "FAIL" not in same
    assert "a mixed dot is not upcast" in mixed


def test_launch_options_reach_the_compiler():
    given = {"num_warps": 4}, {"multibuffer": False}, {"multibufer": False}
    double, single, misspelt = compile_all([job() | {"options": x} for x in given], A950)
    assert double["l1"] == 2 * single["l1"]
    assert "multibufer" in misspelt["error"]
