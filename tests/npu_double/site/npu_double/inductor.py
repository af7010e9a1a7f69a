"""Lets torch_npu's Inductor backend run with no Triton-Ascend. Its generators are untouched."""

import builtins
import dis
import inspect
import re

import torch
import torch.utils._triton
from torch._inductor.runtime import triton_helpers
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch_npu._inductor.codegen import scheduling
from torch_npu._inductor.runtime import triton_helpers as npu_helpers
from torch_npu._inductor.runtime.triton_heuristics import NPUCachingAutotuner

import npu_double

# These two ask Triton for a driver, and the interpreter has none.
torch.utils._triton.triton_hash_with_backend = lambda: "npu-double"
triton_helpers.set_driver_to_gpu = npu_helpers.set_driver_to_gpu = lambda: None


def trial_compile(self):
    """The main generator tries its kernel on Triton's front end, and gives way on any error.

    Two errors are known here. Any other kernel that cannot run fails when it is interpreted.
    """
    used = {x.argval for x in dis.get_instructions(self.fn.fn) if x.opname == "LOAD_GLOBAL"}
    if undefined := used - self.fn.fn.__globals__.keys() - vars(builtins).keys():
        raise NameError(f"{undefined.pop()} is not defined")
    keeps_an_axis = any(
        not axis.startswith("r") for axis in self.inductor_meta.get("axis_names", ())
    )
    is_flattened = "promote_to_tensor" in inspect.getsource(self.fn.fn)
    if self.inductor_meta.get("dual_reduction") and keeps_an_axis and is_flattened:
        raise ValueError("Cannot broadcast, rank mismatch: every axis was reduced, but one is kept")


NPUCachingAutotuner._triton_make_ttir = trial_compile

stock_init = NPUCachingAutotuner.__init__


def init_and_compile(self, fn, *args, **kwargs):
    """With an interpreter, Inductor compiles nothing, and this is its last step before a launch."""
    stock_init(self, fn, *args, **kwargs)
    source = inspect.getsource(fn.fn)
    # A lowering loads the bare template under its own name, and compiles nothing.
    if "MAX_PROGRAMS" in source and not fn.fn.__name__.startswith("triton_fp8_ascend"):
        k, rows = (re.search(x, source) for x in (r"K = tl.cast\((\d+)", r"BLOCK_M .*= (\d+)"))
        loaded = len(re.findall(r"tl.load\(in_ptr", source))
        npu_double.compile_kernel(k and int(k[1]), rows and int(rows[1]), loaded)


NPUCachingAutotuner.__init__ = init_and_compile

stock_run = NPUCachingAutotuner.run


def run_first_config(self, *args, stream, **kwargs):
    """torch_npu's own interpreter path, given the block sizes that its autotuner would supply."""
    blocks = self.configs[0].kwargs
    self.best_runtime_blocks = tuple(blocks[name] for name in self.runtime_block_arg_names)
    return stock_run(self, *args, stream=stream, **kwargs)


NPUCachingAutotuner.run = run_first_config


def note_generator(scheduler, name):
    stock = scheduler.codegen_node

    def codegen_node(self, node):
        result = stock(self, node)
        npu_double.generators.append(name)
        return result

    scheduler.codegen_node = codegen_node


note_generator(scheduling.NPUTritonScheduling, "main")
note_generator(scheduling.NPUNoLinearTritonScheduling, "no-linear")

# Nothing can be timed here, so under max-autotune every choice ties and the first one wins.
AlgorithmSelectorCache.lookup = lambda self, choices, *_, **__: dict.fromkeys(choices, 1.0)
torch._inductor.config.precompilation_timeout_seconds = 0
torch._inductor.config.benchmark_epilogue_fusion = False
