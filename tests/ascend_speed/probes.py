"""Small kernels for the model's own tests, through the real compiler."""

from tests.ascend_compile.rig import compile_all

SOURCE = """
@triton.jit
def gemm(a, b, out, codes, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
         FORM: tl.constexpr):
    for tile in range(tl.program_id(0), tl.cdiv(M, BM) * (N // BN), tl.num_programs(0)):
        m = tile // (N // BN) * BM + tl.arange(0, BM)
        n = tile % (N // BN) * BN + tl.arange(0, BN)
        acc = tl.zeros((BM, BN), tl.float32)
        for start in range(0, K, BK):
            k = start + tl.arange(0, BK)
            if FORM == "masked" or FORM == "hinted":
                x = tl.load(a + m[:, None] * K + k[None, :], m[:, None] < M, 0.0)
            else:
                x = tl.load(a + m[:, None] * K + k[None, :])
            if FORM == "hinted":
                tl.compile_hint(x, "dot_pad_only_k")
            w = tl.load(b + k[:, None] * N + n[None, :])
            if FORM == "mx":
                c = start // 32 + tl.arange(0, BK // 32)
                codes_x = tl.load(codes + m[:, None] * (K // 32) + c[None, :])
                codes_w = tl.load(codes + (M + n[:, None]) * (K // 32) + c[None, :])
                acc = tl.dot_scaled(x, codes_x, "e4m3", w, codes_w, "e4m3", acc)
            else:
                acc = tl.dot(x, w, acc)
        tl.store(out + m[:, None] * N + n[None, :], acc.to(out.dtype.element_ty))

@triton.jit
def double(x, out, ends):
    for start in range(0, tl.load(ends + tl.program_id(0)), 1024):
        i = start + tl.arange(0, 1024)
        tl.store(out + i, tl.load(x + i) * 2)
"""


def _job(function, signature, constants):
    job = {"source": SOURCE, "function": function, "samples": {}, "keep_ir": True}
    return job | {"signature": signature, "constants": constants}


def gemm(operands, out, tile, form="plain", **fixed):
    """`fixed` gives the sizes that are constants."""
    pointers = {"a": f"*{operands}", "b": f"*{operands}", "out": f"*{out}", "codes": "*u8"}
    constants = dict(zip(("BM", "BN", "BK"), tile, strict=True), FORM=form)
    sizes = {name: "i32" for name in "MNK" if name not in fixed}
    return _job("gemm", pointers | sizes, constants | fixed)


def double():
    """Each program doubles as many floats as its entry in a table says."""
    return _job("double", {"x": "*fp32", "out": "*fp32", "ends": "*i32"}, {})


def final_ir(soc, **jobs):
    results = dict(zip(jobs, compile_all(list(jobs.values()), soc), strict=True))
    assert not any("error" in result for result in results.values()), results
    return {name: result["ir"] for name, result in results.items()}
