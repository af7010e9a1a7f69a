"""Moves self-checks and compilation from the first requests to the start of the server."""

from collections.abc import Hashable

from vllm.config import get_current_vllm_config

_STEP = 16  # every tile's height is a multiple, and Triton compiles anew for multiples
_done: set[Hashable] = set()


def most_tokens() -> int:
    """In one step of this engine, with those of the other data-parallel ranks."""
    config = get_current_vllm_config()
    ranks = config.parallel_config.data_parallel_size if config.model_config.is_moe else 1
    return config.scheduler_config.max_num_batched_tokens * ranks


def batch_sizes_to_warm_up(kind: Hashable, most: int) -> list[int]:
    """vLLM warms up only the sizes that it captures. One layer stands for all of its `kind`."""
    is_new = (kind, most) not in _done
    _done.add((kind, most))
    return batch_sizes(most) if is_new else []


def batch_sizes(most: int) -> list[int]:
    """Both ends of each octave, once as a multiple of 16 and once not."""
    sizes, start = {1, 2, _STEP, most - 1, most}, _STEP
    while start < most:
        sizes |= {start + 1, start + _STEP, 2 * start - 1, 2 * start}
        start *= 2
    return sorted((size for size in sizes if 0 < size <= most), reverse=True)
