"""Each rule of `make ascend-check` rejects a kernel that breaks it."""

import pytest

from tests.ascend_compile.check import check
from tests.ascend_compile.rig import A910B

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
    (job(b="*fp8e5"), "unwidened mixed dot"),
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
