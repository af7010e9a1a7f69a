"""One call with its right answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_fp8_ascend.testing import buffers
from torch_fp8_ascend.testing.formats import Expected, assert_matches

Results = tuple[torch.Tensor, ...]


@dataclass
class Case:
    op: Any
    args: tuple[Any, ...]
    answer: Callable[[torch.device], Sequence[Expected]]  # a bound depends on the device
    out: torch.Tensor | None = None
    extra: torch.Tensor | None = None  # a `scale_result` that the answer has, and v2 cannot take

    def __call__(self) -> Results:
        if self.out is not None:
            self.op(*self.args, out=self.out)
            return (self.out,)
        found = self.op(*self.args)
        return (found,) if isinstance(found, torch.Tensor) else tuple(found)

    def __str__(self) -> str:
        return ", ".join(
            f"{tuple(x.shape)} by {x.stride()} at {x.storage_offset()}" for x in self.tensors
        )

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in tree_leaves((self.args, self.out, self.extra)) if torch.is_tensor(x)]

    @property
    def right(self) -> Sequence[Expected]:
        return self.answer(self.tensors[0].device)

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> "Case":
        others = iter(tensors)
        given = self.args, self.out, self.extra
        args, out, extra = tree_map_only(torch.Tensor, lambda _: next(others), given)
        return replace(self, args=args, out=out, extra=extra)

    def on(self, device: torch.device | str, guards: bool = True) -> "Case":
        return self.with_tensors([buffers.copied(x, device, guards) for x in self.tensors])

    def check(self, results: Sequence[torch.Tensor]) -> None:
        for result, expected in zip(results, self.answer(results[0].device), strict=True):
            assert_matches(result, expected)
        if self.out is not None:
            buffers.check_guards(results[0])
