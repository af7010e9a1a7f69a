"""Takes one kernel through Triton-Ascend's front end and Huawei's compiler, with no chip.

Reads a job as JSON from each line of standard input, and writes a result for each. It must run
with Triton-Ascend as `triton`. The last stage, the object file, is in no public package.
"""

import ast
import gc
import importlib.util
import json
import math
import pkgutil
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import ascendnpuir
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend

CHIP = sys.argv[1]
IS_950 = "950" in CHIP
TARGET = GPUTarget("npu", CHIP, 0)
TOOLS = Path(ascendnpuir.__file__).parent / "bin"
BISHENG = TOOLS / f"bishengir-compile{'-a5' * IS_950}"
# What Triton-Ascend passes for each.
FLAGS_910B = (
    "--enable-auto-multi-buffer=True",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
)
FLAGS_950 = (
    "--disable-ffts",
    "--enable-auto-bind-sub-block=True",
    "--enable-auto-blockify-loop",
    "--enable-auto-multi-buffer=True",
    "--enable-hfusion-compile=true",
    "--enable-triton-kernel-compile=true",
    "--enable-vf-merge-level=1",
    "--limit-auto-multi-buffer-of-local-buffer=no-limit",
    "--enable-print-memory-allocated-size",
)
FLAGS = FLAGS_950 if IS_950 else FLAGS_910B
# The flag that Triton-Ascend makes of each launch option.
OPTION_FLAGS = {
    "multibuffer": "enable-auto-multi-buffer",
    "unit_flag": "enable-hivm-unit-flag-sync",
    "sync_solver": "enable-hivm-graph-sync-solver",
    "inject_barrier_all": "enable-hivm-inject-barrier-all-sync",
    "inject_block_all": "enable-hivm-inject-block-all-sync",
} | {
    name: name.replace("_", "-")
    for name in (
        "disable_auto_inject_block_sync",
        "enable_auto_bind_sub_block",
        "enable_hivm_auto_cv_balance",
        "enable_preload",
        "limit_auto_multi_buffer_buffer",
        "limit_auto_multi_buffer_of_local_buffer",
        "limit_auto_multi_buffer_only_for_local_buffer",
        "set_workspace_multibuffer",
        "tile_mix_cube_loop",
        "tile_mix_vector_loop",
    )
}
IGNORED_OPTIONS = ("num_warps", "num_stages")
MX_FORMATS = {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5}
HUNG_SECONDS = 300  # the compiler can deadlock in its own crash handler
# Inductor's own imports need CANN. These are the names that its kernels use. `libdevice` works
# only in a kernel that takes it from torch_npu.
INDUCTOR_PRELUDE = """
import triton
import triton.language as tl
from triton.language import math as tl_math
from triton.language.extra{backend} import libdevice
"""


def load_kernel(job, folder):
    if job.get("module"):
        from torch_fp8_ascend.kernels.assembly import assemble

        parts = {name: pkgutil.resolve_name(path) for name, path in job["parts"].items()}
        return assemble(pkgutil.resolve_name(f"{job['module']}:{job['function']}"), **parts)
    functions = [n for n in ast.parse(job["source"]).body if isinstance(n, ast.FunctionDef)]
    for function in functions:
        function.decorator_list = function.decorator_list[-1:]  # keep only triton.jit
    path = folder / "kernel.py"
    from_torch_npu = "torch_npu._inductor.runtime.triton_helpers import libdevice" in job["source"]
    prelude = INDUCTOR_PRELUDE.format(backend=".ascend" if from_torch_npu else "")
    if "triton_helpers" in job["source"]:  # importing Inductor takes seconds
        prelude += "from torch._inductor.runtime import triton_helpers\n"
    path.write_text(prelude + "\n\n".join(map(ast.unparse, functions)) + "\n")
    spec = importlib.util.spec_from_file_location("kernel", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, job["function"])


def specialised(kernel, job, backend):
    """The source that a launch would compile, where an argument of 1 has become a constant."""
    samples = [job["samples"].get(parameter.name, 2) for parameter in kernel.params]
    attributes = backend.get_attrs_descriptor(kernel.params, samples)
    ones = {kernel.params[index].name: 1 for index in attributes.get_constants()}
    return ASTSource(kernel, job["signature"], job["constants"] | ones, attributes)


def flags_for(options):
    """The chip's flags, changed by a launch's options."""
    flags = {flag.partition("=")[0]: flag for flag in FLAGS}
    for name, value in options.items():
        if name in IGNORED_OPTIONS or value is None:
            continue
        if name == "enable_dynamic_cv_pipeline":  # a pass of later front ends, and not a flag
            if value:
                raise RuntimeError(f"the public front end has no pass for {name}=True")
        elif name in OPTION_FLAGS:
            flags[f"--{OPTION_FLAGS[name]}"] = f"--{OPTION_FLAGS[name]}={value}"
        else:
            raise RuntimeError(f"the rig does not know the launch option {name}")
    return list(flags.values())


@tl.core.builtin
def marked_dot(
    lhs, lhs_scale, lhs_format, rhs, rhs_scale, rhs_format, acc=None, *, _builder=None, **_
):
    """Stands in for `tl.dot_scaled`, which this front end refuses and the back end takes."""
    operands = []
    for operand, name in ((lhs, lhs_format), (rhs, rhs_format)):
        dtype = MX_FORMATS.get(getattr(name, "value", name))
        if dtype is None:
            raise RuntimeError(f"the rig takes dot_scaled only in {' or '.join(MX_FORMATS)}")
        operands.append(operand.to(dtype, bitcast=True, _builder=_builder))
    for tensor in (*operands, lhs_scale, rhs_scale):
        tl.compile_hint(tensor, "mx_operand", _builder=_builder)
    return tl.dot(*operands, acc, _builder=_builder)


def with_mx_matmuls(linalg):
    """Turns each of `marked_dot`'s products into the op that Triton-Ascend 3.2.2 emits."""
    lines, marked, scales = [], [], {}
    for line in linalg.splitlines():
        if mark := re.search(r"annotation.mark (\S+) \{mx_operand\} : (tensor<\w+>)", line):
            marked.append(mark.groups())
            if len(marked) == 4:
                (lhs, _), (rhs, _), *codes = marked
                marked = []
                scales.setdefault(f"{lhs}, {rhs}", []).append(codes)
            continue
        product = re.search(r"linalg.matmul (?:\{.*?\} )?ins\((.*?) : (.*?)\)", line)
        if product and scales.get(product[1]):
            names, types = map(", ".join, zip(*scales[product[1]].pop(0), strict=True))
            inputs = f"ins({product[1]}, {names} : {product[2]}, {types})"
            line = line.replace(product[0], f"hfusion.matmul_mx {inputs}")
        lines.append(line)
    if marked or any(scales.values()):
        raise RuntimeError("a dot_scaled lost its scales in the front end")
    return "\n".join(lines)


def front_end(kernel, job):
    """Python to Triton IR to linalg."""
    # The public wheel holds the 950's code paths behind a flag that is always False.
    for name, module in list(sys.modules.items()):
        if name.startswith("triton.") and hasattr(module, "is_compile_on_910_95"):
            module.is_compile_on_910_95 = IS_950
    backend = make_backend(TARGET)
    options = backend.parse_options(
        {
            "compile_on_910_95": True,
            "enable_select_analysis": True,
            # Triton-Ascend 3.2.2's default, and what torch_npu asks for in a template.
            "compile_mode": "unstructured_in_simt" if job.get("module") else "simd",
        }
        if IS_950
        else {}
    )
    context = ir.context()
    ir.load_dialects(context)
    module = specialised(kernel, job, backend).make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    stages, metadata = {}, {"target": TARGET, **vars(options)}
    backend.add_stages(stages, options)
    ttir = str(stages["ttir"](module, metadata))
    if not IS_950:
        return ttir, stages["ttadapter"](ttir, metadata)
    # This version aborts on a constant cast to FP8. Later ones use the arith casts, as here.
    ttir = re.sub(
        r"tt\.fp_to_fp (\S+), rounding = rtne : (\S+) ->", r"arith.truncf \1 : \2 to", ttir
    )
    ttir = re.sub(r"tt\.fp_to_fp (\S+) : (\S+) ->", r"arith.extf \1 : \2 to", ttir)
    return ttir, with_mx_matmuls(stages["ttadapter"](ttir, metadata))


def back_end(linalg, folder, *flags):
    """The IR with memory planned and routines chosen, or None; and the log."""
    (folder / "kernel.mlir").write_text(linalg)
    command = [BISHENG, "kernel.mlir", f"--target={CHIP}", *flags]
    # It always exits with an error, for want of the last stage.
    command += "--save-temps=.", "-o", "kernel"
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=HUNG_SECONDS)
    planned = folder / "module.hivm.opt.mlir"
    return planned.read_text() if planned.exists() else None, run.stdout + run.stderr


def flattened(hivm):
    """A 910B's IR with branches for loops and plain views, which is how a 950's comes."""
    passes = "--expand-strided-metadata", "--lower-affine", "--convert-scf-to-cf"
    command = TOOLS / "bishengir-opt", *passes
    return subprocess.run(
        command, input=hivm.encode(), capture_output=True, check=True
    ).stdout.decode()


def peak_bytes(hivm, space):
    """The end of the highest buffer that any function places in an address space."""
    peak = 0
    buffer = (
        rf"pointer_cast\((%\w+)\) : memref<([\dx]+)x[a-z]+(\d+)\w*, #hivm.address_space<{space}>"
    )
    for function in hivm.split("func.func"):
        constants = dict(re.findall(r"(%\w+) = \S+constant[ (](\d+) : i64", function))
        for address, shape, bits in re.findall(buffer, function):
            size = math.prod(map(int, shape.split("x"))) * max(int(bits) // 8, 1)
            peak = max(peak, int(constants[address]) + size)
    return peak


def errors_in(log):
    return "; ".join(dict.fromkeys(re.findall(r"error: (.{1,160})", log)))


def compile_job(job, folder):
    flags = flags_for(job.get("options", {}))
    kernel = load_kernel(job, folder)
    ttir, linalg = front_end(kernel, job)
    dots = re.findall(r"tt\.dot .*: tensor<[\dx]+x(\w+)> \* tensor<[\dx]+x(\w+)>", ttir)
    # Tuning mode makes one attempt. The normal mode explains a failure, and may get past it by
    # dropping optimisations.
    hivm, log = back_end(linalg, folder, *flags, "--enable-tuning-mode")
    retried = hivm is None
    if retried:
        hivm, log = back_end(linalg, folder, *flags)
    if hivm is None:
        return {"error": errors_in(log) or ("the compiler crashed" if "Stack dump" in log else log)}
    result = {
        "ub": max(map(int, re.findall(r"UB size = (\d+) bits", log)), default=0) // 8
        or peak_bytes(hivm, "ub"),
        "l1": peak_bytes(hivm, "cbuf"),
        "l0c": peak_bytes(hivm, "cc"),
        "dots": dots,
        "routines": sorted(set(re.findall(r"call @(\w+)", hivm))),
        "scalar_loops": "ExtractedLoadOrStore" in linalg,
        "names_fp8": "f8E" in ttir,
        "retried": retried,
    }
    if job.get("keep_ir"):
        result["ir"] = hivm if IS_950 else flattened(hivm)
        source = specialised(kernel, job, make_backend(TARGET))
        result["parameters"] = [name for name in source.signature if name not in source.constants]
    return result


if __name__ == "__main__":
    gc.set_threshold(100_000)  # as in conftest.py
    # The double has `compile_hint` where Triton-Ascend 3.2.2 does.
    tl.extra.cann = types.SimpleNamespace(extension=tl)
    if IS_950:
        tl.dot_scaled = marked_dot
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as name:
            try:
                result = compile_job(json.loads(line), Path(name))
            except (triton.CompilationError, RuntimeError, subprocess.SubprocessError) as error:
                log = (getattr(error, "stderr", None) or b"").decode()
                while error.__cause__:
                    error = error.__cause__
                result = {"error": errors_in(log) or str(error)[-600:]}
        print("RESULT", json.dumps(result), flush=True)
