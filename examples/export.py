"""Export an FP8 linear layer with torch.export, and lower it to TOSA with torch-mlir."""

import argparse
import re
from pathlib import Path

import torch
from torch_mlir import fx

import torch_fp8_ascend as fp8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", choices=("tensorwise", "rowwise"), default="rowwise")
    parser.add_argument("--out", type=Path, help="a file for the TOSA module")
    options = parser.parse_args()

    x = torch.randn(16, 64, dtype=torch.bfloat16)
    layer = torch.nn.Linear(64, 48, dtype=torch.bfloat16)
    fp8.nn.convert(layer, options.recipe, activations="static", calibrate=lambda layer: layer(x))

    program = torch.export.export(layer, (x,))
    print("exported:", *(node.target for node in program.graph.nodes if node.op == "call_function"))
    tosa = str(fx.export_and_import(program, output_type="tosa"))
    print("lowered:", *re.findall(r"= (tosa\.(?!const|reshape)\w+)", tosa))
    if options.out:
        options.out.write_text(tosa)


if __name__ == "__main__":
    main()
