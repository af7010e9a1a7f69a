"""What clients need of the double, beyond our own ops."""

import pytest
import torch
import torch.distributed as dist

from tests.devices import DEVICE
from tests.inputs import BF16, E4M3, FP32, randn


@pytest.mark.double
def test_histc_counts_integers():
    experts = torch.tensor([0, 3, 3, 1], dtype=torch.int32, device=DEVICE)
    counts = torch.histc(experts, bins=4, min=0, max=3)
    assert counts.dtype == torch.int32 and counts.tolist() == [1, 1, 0, 2]


@pytest.mark.double
def test_mm_with_a_wider_output():
    a, b = randn(5, 32, dtype=BF16), randn(32, 7, dtype=BF16)
    torch.testing.assert_close(torch.mm(a, b, out_dtype=FP32), a.float() @ b.float())


@pytest.mark.double
def test_autotune_takes_the_first_config():
    import triton
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": x}) for x in (4, 8)], key=[])
    @triton.jit
    def fill(out, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), 1)

    fill[(1,)](out := torch.zeros(8, device=DEVICE))
    assert out.tolist() == [1] * 4 + [0] * 4


@pytest.mark.double
def test_a_910b_moves_fp8_only_as_plain_bytes(monkeypatch):
    monkeypatch.setattr("npu_double.faults", {"no-fp8-ops"})
    host = torch.randn(4, 8).to(E4M3)
    there = host.npu()
    assert torch.equal(there.cpu().float(), host.float())
    for copy in (there.t().contiguous, host.t().npu, there[:, ::2].cpu, there.float):
        with pytest.raises(RuntimeError, match="does not support FP8"):
            copy()


@pytest.mark.double
def test_a_second_hccl_group():
    x, gathered = randn(3), torch.zeros(3, device=DEVICE)
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_gather_into_tensor(gathered, x, dist.new_group(backend="hccl"))
    finally:
        dist.destroy_process_group()
    assert torch.equal(gathered, x)
