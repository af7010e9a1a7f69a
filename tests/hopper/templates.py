"""Compiles for Hopper the templates that Inductor wrote for the interpreter. Takes their files."""

import ast
import runpy
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def compile_for_hopper(path):
    """Inductor's decorator would need a GPU, so its facts are read from the text."""
    module = ast.parse(path.read_text())
    kernel = next(x for x in module.body if getattr(x, "name", "").startswith("triton_tem"))
    facts = {x.arg: x.value for x in kernel.decorator_list.pop(0).keywords}
    meta = dict(
        zip((x.value for x in facts["triton_meta"].keys), facts["triton_meta"].values, strict=True)
    )
    signature = ast.literal_eval(meta["signature"])
    module.body = [x for x in module.body if "set_driver" not in ast.unparse(x)]
    (bare := path.with_suffix(".bare.py")).write_text(ast.unparse(module))
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, x in enumerate(signature.values()) if "*" in x
    }
    source = ASTSource(runpy.run_path(str(bare))[kernel.name], signature, {}, aligned)
    options = {x: facts[x].value for x in ("num_warps", "num_stages")}
    return triton.compile(source, GPUTarget("cuda", 90, 32), options)


if __name__ == "__main__":
    print(max(compile_for_hopper(Path(x)).metadata.shared for x in sys.argv[1:]))
