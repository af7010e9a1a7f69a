"""The fusion pass's CPU time, on any machine: python -m benchmarks.fusion_pass"""

import argparse
import gc
import os
import time

# Triton reads this when it is first imported.
os.environ["TRITON_INTERPRET"] = "1"

import torch
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx

import torch_fp8_ascend as fp8
from benchmarks.decoder_layer import DecoderLayer, inputs
from torch_fp8_ascend.lowerings.fusion.passes import FusionPass
from torch_fp8_ascend.patches import inductor_on

# The pass reads no data, so a narrow layer costs what a wide one does.
WIDTH = 256
SHAPES = {"qkv": (512, WIDTH), "o": (WIDTH, WIDTH), "up": (1024, WIDTH), "down": (WIDTH, 512)}


def traced_layer(m: int) -> torch.fx.Graph:
    """Its inputs are x, cos, sin, and then the layer's own tensors."""
    layer = fp8.nn.convert(DecoderLayer(SHAPES).bfloat16())
    own = dict(layer.named_parameters()) | dict(layer.named_buffers())

    def call(given: list[torch.Tensor], own: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.func.functional_call(layer, own, tuple(given))

    arguments = inputs(m, WIDTH, torch.device("cpu")), own
    decomposed = make_fx(call, select_decomp_table(), tracing_mode="fake")(*arguments)
    # Some decompositions work in place, and Inductor's passes see a functional graph.
    return make_fx(torch.func.functionalize(decomposed), tracing_mode="fake")(*arguments).graph


def stacked(layer: torch.fx.Graph, count: int) -> torch.fx.Graph:
    """Copies of one trace, since tracing 160 layers takes far longer than the pass."""
    graph, given = torch.fx.Graph(), layer.find_nodes(op="placeholder")
    x, cos, sin = map(graph.node_copy, given[:3])
    for own in [list(map(graph.node_copy, given[3:])) for _ in range(count)]:
        result = graph.graph_copy(layer, dict(zip(given, [x, cos, sin, *own], strict=True)))
        (x,) = torch.utils._pytree.tree_leaves(result)
    graph.output([x])
    return graph


def seconds(layer: torch.fx.Graph, count: int) -> float:
    graph = stacked(layer, count)
    fake_mode = next(iter(graph.nodes)).meta["val"].fake_mode
    gc.collect()
    with V.set_fake_mode(fake_mode), inductor_on("cpu"), fp8.record() as notes:
        start = time.process_time()
        FusionPass().apply(graph)
        spent = time.process_time() - start
    # Each GEMM has a cast, and the merged gate and up are one more fusion.
    assert len(notes) == (len(SHAPES) + 1) * count, f"{len(notes)} fusions in {count} layers"
    return spent


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", nargs="+", type=int, default=(4, 64))
    parser.add_argument("--layers", nargs="+", type=int, default=(8, 32, 80, 160))
    options = parser.parse_args()
    fp8.enable("cpu")
    print("| M | layers | seconds of CPU | ms a layer |")
    for m in options.m:
        layer = traced_layer(m)
        seconds(layer, 1)  # the first run imports and fills caches
        for count in options.layers:
            spent = seconds(layer, count)
            print(f"| {m} | {count} | {spent:.2f} | {1000 * spent / count:.1f} |", flush=True)


if __name__ == "__main__":
    main()
