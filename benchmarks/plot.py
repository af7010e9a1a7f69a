"""Draws one layer's speed against M, under the roofline."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Result

CASE = "Llama-3-8B qkv"


def draw(results: Sequence[Result], title: str, path: Path) -> None:
    """The roof is an elementwise kernel's bandwidth, then the fastest GEMM that either side ran."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()

    def rate(result: Result, us: float | None) -> float:
        return (result.tflops or 0) * result.default_us / us if us else float("nan")

    results = [x for x in results if x.job.startswith("scaled_mm")]
    peak = max(rate(x, min(x.alone_us, x.peer_us or x.alone_us)) for x in results)
    for accumulation, style in (("exact", "--"), ("fast", "-")):
        line = [
            x for x in results if x.case == CASE and x.work.endswith(f"rowwise, {accumulation}")
        ]
        ms = [x.m for x in line]
        ours, stock = [rate(x, x.alone_us) for x in line], [rate(x, x.peer_us) for x in line]
        axes.plot(ms, ours, f"C3o{style}", label=f"our kernels alone, {accumulation}")
        axes.plot(ms, stock, f"C0{style}", label=f"stock, {accumulation}")
    axes.plot(ms, [rate(x, x.bf16_us) for x in line], "C2:", label="bf16")
    roof = [min(peak, rate(x, x.default_us * (x.bandwidth_share or 0))) for x in line]
    axes.plot(ms, roof, "k", linewidth=0.8, label="roofline")
    axes.set(xscale="log", yscale="log", xlabel="M", ylabel="TFLOPS")
    axes.set_title(f"{CASE}, rowwise scales\n{title}", fontsize=10)
    axes.legend()
    figure.savefig(path, dpi=110)
