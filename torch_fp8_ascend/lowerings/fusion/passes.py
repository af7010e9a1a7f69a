"""Runs the fusions, in order. No step may visit the whole graph for each GEMM."""

import os

import torch
from torch._inductor.pattern_matcher import PatternMatcherPass

from torch_fp8_ascend import backends
from torch_fp8_ascend.lowerings.fusion import (
    both_axes,
    extremes,
    float64,
    gelu,
    gemms,
    layers,
    quantizers,
    squares,
)
from torch_fp8_ascend.lowerings.fusion.axes import equal
from torch_fp8_ascend.lowerings.fusion.rewriting import CONVERT
from torch_fp8_ascend.lowerings.fusion.sites import Site
from torch_fp8_ascend.lowerings.routing import fake_call, why_not_template
from torch_fp8_ascend.ops import overrides
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.scaling.describe import describe
from torch_fp8_ascend.scaling.formats import FP8_DTYPES

aten = torch.ops.aten
# Each function gives the node that replaces one of that op, or None.
_REWRITES = (
    (aten.maximum.default, extremes.joined, "joined a minimum and a maximum into one amax"),
    (CONVERT, float64.in_fp32, "moved a float64 step of a scale to fp32"),
    (aten.gelu.default, gelu.expanded, "expanded a GELU into pointwise ops"),
)


def is_on() -> bool:
    return os.environ.get("TORCH_FP8_ASCEND_FUSION", "1") != "0"


class FusionPass(PatternMatcherPass):
    """Joins Inductor's list of pattern passes, and so leaves the custom-pass options free."""

    def apply(self, gm: torch.fx.GraphModule | torch.fx.Graph) -> int:
        graph = gm.graph if isinstance(gm, torch.fx.GraphModule) else gm
        sites = _sites(graph) if is_on() else []
        if not sites:
            return 0
        for op, rewrite, what in _REWRITES:
            count = 0
            for node in graph.find_nodes(op="call_function", target=op):
                if replacement := rewrite(node):
                    node.replace_all_uses_with(replacement)
                    count += 1
            if count:
                record.note("graph", "", "fusion", f"{what} ({count} found)")
        graph.eliminate_dead_code()

        layers.join(graph, sites)
        sites = [site for site in sites if not site.node._erased]
        # Decode GEMMs may share a chain, so all are read before any is replaced.
        cuts: set[torch.fx.Node] = set()
        every = {site.node for site in sites}
        inline = {site.node for site in sites if gemms.inline_chain(site, every, cuts)}
        casts = quantizers.fuse(
            (site, side)
            for site in sites
            for side in "ab"
            if site.has_chain(side) and (side == "b" or site.node not in inline)
        )
        both_axes.join(casts + quantizers.fuse_saved(graph))
        squares.fuse(graph, sites[0].node.meta["val"].device)
        for site in sites:
            chain = gemms.inline_chain(site, inline, cuts) if site.node in inline else None
            if site.layer:
                layers.fuse(site, chain)
            elif (choice := site.choose(inline=chain is not None)).path.config:
                gemms.fuse(site, choice, chain)
        return len(sites)


def _sites(graph: torch.fx.Graph) -> list[Site]:
    sites = []
    for node in graph.nodes:
        if node.target in BINDERS and overrides.is_installed(node.meta["val"].device.type):
            call = fake_call(node)
            gemm, target = describe(call), backends.target_for(call.a.device)
            readable = gemm.span != 16 and gemm.a.dtype in FP8_DTYPES and not equal(gemm.k, 1)
            if target and readable and not why_not_template(call, gemm, target):
                sites.append(Site(node, gemm, target))
    return sites
