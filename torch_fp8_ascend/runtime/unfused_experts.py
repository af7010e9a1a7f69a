"""A mixture whose GEMMs are in fp32, with torch ops between them. It never waits for the device."""

import random
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.ascend.nz import plain_format
from torch_fp8_ascend.backends.planner import plan_fp32_gemm
from torch_fp8_ascend.reference.experts import Projection, SortedMixture, plain_product
from torch_fp8_ascend.runtime import record, selector
from torch_fp8_ascend.runtime.launch_cache import launch_all
from torch_fp8_ascend.runtime.paths import PLAIN_TORCH, Path
from torch_fp8_ascend.runtime.settings import Settings
from torch_fp8_ascend.runtime.strides import as_rows, rows_by_k, vector
from torch_fp8_ascend.runtime.verdicts import Check
from torch_fp8_ascend.scaling.formats import as_bytes
from torch_fp8_ascend.scaling.inputs import Inputs, Tensors
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.mixtures import draw_product

_OPS, _E4M3 = torch.ops.fp8_ascend, torch.float8_e4m3fn


class UnfusedMixture(SortedMixture):
    def product(self, rows: torch.Tensor, of: Projection, backward: bool = False) -> torch.Tensor:
        weight, k_major = rows_by_k(plain_format(of.weight), k_dim=1)
        target, recipe = backends.require_target(rows.device), self.mixture.recipe
        work = Fp32Product(target, rows.device, recipe, weight.dtype, k_major, backward)
        tensors = as_rows(rows), weight, of.scale, self.offs
        path, out = selector.run(work, lambda path: work.run(path, *tensors))
        record.note_path("fp8_ascend.fused_experts, a GEMM", recipe.value, path)
        return out

    def through_fp8(self, rows: torch.Tensor, static: torch.Tensor | None) -> torch.Tensor:
        if static is None:
            pair = _OPS.quantize(rows, self.mixture.input_recipe.value, _E4M3)
        else:
            pair = _OPS.cast(rows, static, _E4M3), static.reshape(1, 1)
        return _OPS.dequantize(*pair, torch.float32)


@dataclass(frozen=True)
class Fp32Product(selector.Work):
    what = "the experts' GEMM in fp32"
    recipe: Recipe
    dtype: torch.dtype
    k_major: bool
    backward: bool

    def paths(self, chosen: Settings) -> Iterable[Path]:
        if chosen.force != "torch":
            config = plan_fp32_gemm(self.target, self.recipe, self.k_major, self.backward)
            yield Path("triton", config, f"the fp32 tile for {self.target.name}")
        yield PLAIN_TORCH

    def run(
        self,
        path: Path,
        rows: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        offs: torch.Tensor,
    ) -> torch.Tensor:
        if path.config is None:
            return plain_product(rows, weight, scale, offs, self.recipe, self.backward)
        from torch_fp8_ascend.kernels.experts import dequantizing  # imports Triton

        out = rows.new_empty(len(rows), weight.shape[2 if self.backward else 1])
        stack = Tensors(weight, None, vector(as_bytes(scale)))
        inputs = Inputs(Tensors(rows, None, None), stack, None, None, offs)
        launch = dequantizing.launch(inputs, out, self.recipe, path.config, self.backward)
        launch_all(self.target, None, self.device, [launch])
        return out

    def check(self, path: Path) -> Check:
        style = Style("rows" if self.k_major else "columns")
        probe = self.recipe.value, self.dtype, style, self.backward, path.config.tile.m + 3

        def compare() -> None:
            case = draw_product(*probe, random.Random(0)).on(self.device)
            case.check([self.run(path, *case.args)])

        return Check(f"experts in fp32: {probe!r} {path.config!r}", compare)
