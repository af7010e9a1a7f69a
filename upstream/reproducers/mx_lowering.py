"""Two faults in how AscendNPU-IR lowers an MX product. Exits with 1 if it shows the one named.

It needs no NPU: `pip install ascendnpu-ir`, then `python mx_lowering.py accumulation|transpose`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ascendnpuir

# What Triton-Ascend makes of `acc = tl.dot(a, b, acc)`, or of `tl.dot_scaled`, in a loop over K.
KERNEL = """
!fp8 = tensor<64x64xf8E4M3FN>
!codes = tensor<64x2xi8>
!sum = tensor<64x64xf32>
func.func @gemm(%lock: memref<?xi8>, %workspace: memref<?xi8>, %A: memref<?xf8E4M3FN>,
    %B: memref<?xf8E4M3FN>, %S: memref<?xi8>, %OUT: memref<?xf32>, %K: index,
    %g0: i32, %g1: i32, %g2: i32, %p0: i32, %p1: i32, %p2: i32) attributes {{
    SyncBlockLockArgIdx = 0 : i64, WorkspaceArgIdx = 1 : i64, global_kernel = "local",
    mix_mode = "mix", parallel_mode = "simd"}} {{
  %first = arith.constant 0 : index
  %step = arith.constant 4096 : index
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : !sum
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !sum) -> !sum
  %total = scf.for %k = %first to %K step %step iter_args(%acc = %zeros) -> (!sum) {{
    {loads}
    %room = tensor.empty() : !fp8
    %BT = linalg.transpose ins(%B_tile : !fp8) outs(%room : !fp8) permutation = [1, 0]
    %next = {product} outs(%acc : !sum) -> !sum
    scf.yield %next : !sum
  }}
  %out = memref.reinterpret_cast %OUT to offset: [0], sizes: [64, 64], strides: [64, 1]
      : memref<?xf32> to memref<64x64xf32>
  bufferization.materialize_in_destination %total in writable %out : (!sum, memref<64x64xf32>) -> ()
  return
}}
"""
LOAD = """
    %{x}_view = memref.reinterpret_cast %{x} to offset: [%k], sizes: [64, {n}], strides: [{n}, 1]
        : memref<?x{type}> to memref<64x{n}x{type}, strided<[{n}, 1], offset: ?>>
    %{x}_copy = memref.alloc() : memref<64x{n}x{type}>
    memref.copy %{x}_view, %{x}_copy
        : memref<64x{n}x{type}, strided<[{n}, 1], offset: ?>> to memref<64x{n}x{type}>
    %{x}_tile = bufferization.to_tensor %{x}_copy restrict writable : memref<64x{n}x{type}>
"""
PRODUCTS = {
    "plain": "linalg.matmul ins(%A_tile, {b} : !fp8, !fp8)",
    "MX": "hfusion.matmul_mx ins(%A_tile, {b}, %S_tile, %S_tile : !fp8, !fp8, !codes, !codes)",
}


def lowered(product: str) -> str:
    inputs = ("A", 64, "f8E4M3FN"), ("B", 64, "f8E4M3FN"), ("S", 2, "i8")
    loads = "".join(LOAD.format(x=name, n=width, type=dtype) for name, width, dtype in inputs)
    compiler = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile-a5"
    flags = "--enable-hfusion-compile=true", "--enable-triton-kernel-compile=true", "--disable-ffts"
    command = str(compiler), "k.mlir", "--target=Ascend950PR_9599", *flags, "--save-temps=.", "-o=k"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.mlir").write_text(KERNEL.format(loads=loads, product=product))
        # Without CANN it fails at the object file, after it has saved the final IR.
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        final = Path(folder, "module.hivm.opt.mlir")
        if not final.exists():
            raise RuntimeError(done.stderr)
        return final.read_text()


def cannot_accumulate(name: str) -> bool:
    """The plain routine takes one flag, which says whether this step starts the sum."""
    text = lowered(PRODUCTS[name].format(b="%B_tile"))
    ((routine, types),) = re.findall(r"call @(mma\w+)\(.*?\) : (.*)", text)
    flags = len(re.findall(r"\bi1\b", types))
    print(f"{name}: {routine}, with {flags} flags")
    return flags == 0


def gathers(name: str) -> bool:
    text = lowered(PRODUCTS[name].format(b="%BT"))
    found = sorted(set(re.findall(r"copy_ubuf_to_cbuf|\w*gather\w*", text)))
    print(f"{name}: B is transposed {f'on the vector cores: {found}' if found else 'by the cube'}")
    return bool(found)


FAULTS = {
    "accumulation": (cannot_accumulate, "the MX routine is never told to add to L0C"),
    "transpose": (gathers, "an MX product's transposed operand detours through UB"),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fault", choices=FAULTS)
shows, message = FAULTS[parser.parse_args().fault]
if [shows(name) for name in PRODUCTS] == [False, True]:
    sys.exit(f"DEFECT: {message}")
