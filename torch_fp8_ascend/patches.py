"""Every patch of a private API, each with the upstream change that would make it needless.

Only `backends/interpreter/exact.py` lies apart, since the NPU double loads it without the package.
Inductor takes seconds to import, so each patch imports what it needs.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses import fake_impls

from _torch_fp8_ascend_startup import after_import

Hook = Callable[..., Any]
_NPU_GENERATOR = "torch_npu._inductor.codegen.triton"
_NPU_LOWERING = "torch_npu._inductor.lowering"
_NPU_SCHEDULING = "torch_npu._inductor.codegen.npu_combined_scheduling"


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)


def _wrapped(owner: object, name: str, hook: Hook) -> contextlib.AbstractContextManager[None]:
    """`hook` takes the stock function, and then its arguments."""
    stock = getattr(owner, name)
    return replaced(owner, name, functools.wraps(stock)(lambda *a, **k: hook(stock, *a, **k)))


def add_fake_rule(ops: Container[OpOverload], rule: Hook) -> None:
    """Upstream: let a `register_fake` rule return NotImplemented, to reach the Meta kernel."""
    fake_impls.op_implementations_checks.insert(0, (ops.__contains__, rule))


_in_inductor = contextlib.ExitStack()  # it holds the hooks for as long as the process lives


def hook_into_inductor(
    lowerings: Mapping[OpOverload, Hook],
    fusion_pass: Any,
    cache_key: Any,
    can_fuse: Hook,
    compile_graph: Hook,
    compile_kernel: Hook,
) -> None:
    """Installs every hook, or raises and leaves none."""
    from torch._inductor import compile_fx
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codegen.common import custom_backend_passes
    from torch._inductor.fx_passes import post_grad
    from torch._inductor.scheduler import Scheduler

    if torch.__version__.startswith("2.14."):  # hardly any model compiles on torch_npu 2.14.0
        after_import(_NPU_LOWERING, _accept_strict_sum)
        after_import(_NPU_SCHEDULING, _skip_cuda_epilogues)
    after_import(_NPU_GENERATOR, _loop_over_dynamic_reductions)
    with contextlib.ExitStack() as undo:
        # Inductor hashes every entry here, and runs only those named after a device.
        # Upstream: a registry of extensions' cache keys.
        custom_backend_passes["torch_fp8_ascend"] = cache_key
        undo.callback(custom_backend_passes.pop, "torch_fp8_ascend")
        # Users and torch_npu both assign the custom-pass options. Upstream: make those lists.
        post_grad.pass_patterns.append(fusion_pass)
        undo.callback(post_grad.pass_patterns.remove, fusion_pass)
        # Upstream: let a template decline an epilogue.
        undo.enter_context(_wrapped(Scheduler, "can_fuse", can_fuse))
        # Upstream: when a template fails to compile, unfuse its epilogue or take the next choice.
        undo.enter_context(_wrapped(compile_fx, "fx_codegen_and_compile", compile_graph))
        undo.enter_context(_wrapped(AsyncCompile, "triton", compile_kernel))
        _register_lowerings(lowerings)
        _in_inductor.push(undo.pop_all())


def _register_lowerings(ours: Mapping[OpOverload, Hook]) -> None:
    """One that gives None leaves its call to the stock one.

    Upstream: torch_npu should not overwrite a registered lowering with a fallback.
    """
    from torch._inductor import lowering

    def first_of(own: Hook, stock: Hook, *args: Any, **kwargs: Any) -> Any:
        out = own(*args, **kwargs)
        return stock(*args, **kwargs) if out is None else out

    def wrap_stock() -> None:
        for op, own in ours.items():
            fallback = lowering.fallback_handler(op, add_to_fallback_set=False)
            stock = lowering.lowerings.get(op, fallback)
            lowering.lowerings[op] = functools.partial(first_of, own, stock)

    if hasattr(lowering, "user_lowerings"):  # the one table that torch_npu leaves alone
        lowering.user_lowerings.update(ours)
    else:  # torch 2.11, whose Dynamo does not know v2 either
        torch._dynamo.allow_in_graph([torch._scaled_mm_v2, torch._scaled_grouped_mm_v2])
        wrap_stock()
        after_import("torch_npu._inductor", wrap_stock)


_in_clients = contextlib.ExitStack()


def hook_into_peft(wrap_layer: Hook, find_targets: Hook, retarget: Hook, check_copy: Hook) -> None:
    """Upstream: let a package register its linear layer with peft, for every config."""
    from peft.tuners import tuners_utils
    from peft.tuners.lora import model
    from peft.utils import other

    def in_mixtures() -> None:
        _in_clients.enter_context(_wrapped(sys.modules[late], "_convert_peft_config_moe", retarget))

    late = "peft.utils.transformers_weight_conversion"  # it imports peft, which is not whole yet

    with contextlib.ExitStack() as undo:
        for place in (
            (model, "dispatch_default", wrap_layer),
            (tuners_utils, "_maybe_include_all_linear_layers", find_targets),
            (other.ModulesToSaveWrapper, "check_module", check_copy),
        ):
            undo.enter_context(_wrapped(*place))
        _in_clients.push(undo.pop_all())
    after_import(late, in_mixtures)


# For each module of torchao, the names in it that a hook of integrations/torchao.py takes over.
_IN_TORCHAO = {
    "quantization.quant_api": {"_check_hardware_support": "check_hardware"},
    "quantization.quantize_.workflows.float8.float8_tensor": {
        "_float8_addmm_impl": "inference_linear",
        "blockwise_fp8_gemm": "inference_block_gemm",
    },
    "prototype.blockwise_fp8_training.linear": {
        "is_sm_at_least_90": "is_hopper",
        "_run_blockwise_mm": "block_gemm",
        "triton_fp8_blockwise_act_quant_lhs": "rows_by_blocks",
        "triton_fp8_blockwise_act_quant_rhs": "columns_by_blocks",
        "triton_fp8_blockwise_act_quant_transposed_lhs": "transpose_by_blocks",
        "triton_fp8_blockwise_weight_quant_rhs": "weight_by_blocks",
        "triton_fp8_blockwise_weight_quant_transposed_rhs": "weight_transpose_by_blocks",
    },
    "prototype.mx_formats.mx_tensor": {
        "triton_to_mxfp8_dim0": "mx_rows",
        "_addmm_mx_dispatch": "mx_gemm",
    },
    "prototype.moe_training.mxfp8_linear": {"_to_mxfp8_dim1_kernel_wrapper": "mx_columns"},
    "prototype.moe_training.mxfp8_grouped_mm": {
        "_SM100_KERNELS_AVAILABLE": "has_mx_kernels",
        "_compute_fwd_sm100": "mx_experts_forward",
        "_compute_dgrad_sm100": "mx_experts_input_gradient",
        "_compute_wgrad_sm100": "mx_experts_weight_gradient",
    },
    "prototype.moe_training.fp8_grouped_mm": {
        "triton_fp8_rowwise_2d_scale_and_cast": "expert_rows",
        "triton_fp8_colwise_3d_scale_and_cast": "expert_columns",
        "triton_fp8_rowwise_3d_transpose_rhs": "expert_transposes",
        "triton_fp8_per_group_colwise_scales_dual": "expert_groups",
    },
}


def hook_into_torchao(**hooks: Hook) -> None:
    """Each module gets all its hooks or none, once it is imported. The hook of a flag gives a flag.

    Upstream: choose kernels and check hardware by the tensor's device, through a registry.
    """

    def hook_into(path: str, names: dict[str, str]) -> None:
        module = sys.modules[path]
        if missing := [name for name in names if not hasattr(module, name)]:
            message = f"torch_fp8_ascend leaves {path} as it is: this version lacks {missing}"
            return warnings.warn(message, stacklevel=2)
        for name, role in names.items():
            stock, hook = getattr(module, name), hooks[role]
            setattr(
                module, name, functools.partial(hook, stock) if callable(stock) else hook(stock)
            )

    for path, names in _IN_TORCHAO.items():
        after_import(f"torchao.{path}", functools.partial(hook_into, f"torchao.{path}", names))


def takes_templates(device: torch.device) -> bool:
    """Before 2.13.0, torch_npu's scheduler and launcher take none, nor any compiler option."""
    return device.type != "npu" or hasattr(sys.modules.get(_NPU_GENERATOR), "NPUTritonKernel")


@functools.cache
def template_class(triton_meta: str = "") -> Any:
    """Based on PyTorch's class on every device: torch_npu's subclass emits a fused store twice.

    `triton_meta` holds further entries of that dictionary, as source text.
    """
    import sympy
    from torch._inductor.codegen.triton import texpr
    from torch._inductor.select_algorithm import TritonTemplate, TritonTemplateKernel
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    sizes = SymT.SIZE, SymT.PRECOMPUTED_SIZE, SymT.UNBACKED_INT

    class Kernel(TritonTemplateKernel):
        def gen_common_triton_imports(self) -> str:  # type: ignore[override]
            """On Ascend the stock `libdevice` is empty. Upstream: take imports from the device."""
            if self.output_node.get_device().type != "npu":
                return super().gen_common_triton_imports()
            return sys.modules[_NPU_GENERATOR].NPUTritonKernel.gen_common_triton_imports()

        def jit_lines(self) -> str:
            """Upstream: let a template add its chip's options to `triton_meta`."""
            return super().jit_lines().replace("triton_meta={", "triton_meta={" + triton_meta, 1)

        def set_subgraph_body(self, body_name: str) -> Any:
            """Upstream: write a derived index anew for each `store_output` of a kernel."""
            for tree in self.range_trees:
                tree.cache_clear()
            return super().set_subgraph_body(body_name)

        def size(self, name: str | None, index: int) -> str:
            """Upstream: let a template read the sizes that its grid is made from."""
            if name == "grid":
                return texpr(self.rename_indexing(sympy.sympify(self.call_sizes[index])))
            return super().size(name, index)

        def load(self, name: str, index: sympy.Expr) -> Any:
            """Triton-Ascend aborts on a tile with a stride of 0. Upstream: load it as a vector."""
            whole_tile: Any = self.template_mask, self.template_out_shape
            axes = tuple(s.name for s in index.free_symbols if not symbol_is_type(s, sizes))
            if axes in (("idx_m",), ("idx_n",)):
                height, width = whole_tile[1]
                row: Any = "(idx_n < N)", ("1", width)
                column: Any = "(idx_m < M)", (height, "1")
                self.template_mask, self.template_out_shape = column if axes == ("idx_m",) else row
            try:
                return super().load(name, index)
            finally:
                self.template_mask, self.template_out_shape = whole_tile

    return type("Template", (TritonTemplate,), {"kernel_type": Kernel})


def output_code_unsaved() -> contextlib.AbstractContextManager[None]:
    """A listener wants its own graph's code, not a self-check's. Upstream: make it thread-local."""
    from torch._inductor.graph import GraphLowering

    return replaced(GraphLowering, "save_output_code", None)


@contextlib.contextmanager
def inductor_on(device: torch.device | str) -> Iterator[None]:
    """Within this, `torch.compile` generates Triton and uses our templates, on the CPU too.

    Upstream: give Triton's interpreter a backend hash, which now needs a driver.
    """
    from torch._inductor import config
    from torch.utils import _triton

    with contextlib.ExitStack() as stack:
        if torch.device(device).type == "cpu":
            stack.enter_context(config.patch(cpu_backend="triton"))
            stack.enter_context(
                replaced(_triton, "triton_hash_with_backend", lambda: "interpreter")
            )
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Could not find an active CPU backend")
        yield


@contextlib.contextmanager
def allocating_with(empty_strided: Hook, device: torch.device) -> Iterator[None]:
    """For the graphs compiled so far. Upstream: let a dispatch mode see a graph's allocations."""
    with contextlib.ExitStack() as stack:
        # A replayed launch on a GPU allocates as a graph does.
        stack.enter_context(replaced(torch._C._dynamo.guards, "_empty_strided_cuda", empty_strided))
        for module, graph in sys.modules.copy().items():
            if module.startswith("torch._inductor.runtime.compile_tasks."):
                for name in {"empty_strided", f"empty_strided_{device.type}"} & vars(graph).keys():
                    stack.enter_context(replaced(graph, name, empty_strided))
        yield


def _loop_over_dynamic_reductions() -> None:
    """Our guard on a decode's M makes a reduction over M persistent, and so silently wrong.

    Upstream: torch_npu sizes that block by the first length that it sees, and masks no load.
    """
    kernel = getattr(sys.modules[_NPU_GENERATOR], "NPUIndexTritonKernel", None)

    def if_static(stock: Hook, self: Any) -> bool:
        length = self.features.reduction_numel
        length = length.numels() if hasattr(length, "numels") else length
        return not getattr(length, "free_symbols", None) and stock(self)

    if kernel:
        _in_inductor.enter_context(_wrapped(kernel, "should_use_persistent_reduction", if_static))


def _accept_strict_sum() -> None:
    """Every sum passes this option, which is off by default. Upstream: torch_npu should take it."""
    from torch._inductor import lowering

    module: Any = sys.modules[_NPU_LOWERING]
    stock = module.make_reduction

    def make_reduction(*args: Any, **options: Any) -> Any:
        if not options.get("strict_sum"):
            options.pop("strict_sum", None)
        return stock(*args, **options)

    module.make_reduction = make_reduction
    if lowering.make_reduction is stock:
        lowering.make_reduction = make_reduction


def _skip_cuda_epilogues() -> None:
    """Fusing a template reads a member that only CUDA has. Upstream: override this in torch_npu."""
    scheduling = sys.modules[_NPU_SCHEDULING].NPUCombinedScheduling
    if "can_fuse_reduction_epilogue" not in vars(scheduling):
        scheduling.can_fuse_reduction_epilogue = lambda *_: False


_in_transformers = contextlib.ExitStack()


def hook_into_from_pretrained(around: Hook, choose_quantizer: Hook, load_weights: Hook) -> None:
    """Installs every hook, or raises and leaves none."""
    from transformers import modeling_utils

    model = modeling_utils.PreTrainedModel
    entry, load = (vars(model)[x].__func__ for x in ("from_pretrained", "_load_pretrained_model"))
    with contextlib.ExitStack() as undo:
        # The registry of quantizers goes by config.json alone, and ModelSlim writes nothing there.
        # Upstream: show a quantizer the files and the devices, and let it claim or decline them.
        undo.enter_context(_wrapped(modeling_utils, "get_hf_quantizer", choose_quantizer))
        hooked = functools.wraps(entry)(lambda *a, **k: around(entry, *a, **k))
        model.from_pretrained = classmethod(hooked)
        # Upstream: let a quantizer give the state dict, as only GGUF's may.
        model._load_pretrained_model = staticmethod(functools.partial(load_weights, load))
        _in_transformers.push(undo.pop_all())


def wrap_save_pretrained(hook: Hook) -> None:
    """Upstream: let a module say how it is saved. A quantizer serves only what it loaded."""
    from transformers import PreTrainedModel

    _in_transformers.enter_context(_wrapped(PreTrainedModel, "save_pretrained", hook))


@contextlib.contextmanager
def saving_as(model: Any, quantization_config: Mapping[str, Any]) -> Iterator[None]:
    """Hides the model's quantizer, which would replace the state dict, and its parts' configs."""
    config = model.config
    parts = (getattr(config, name, None) for name in config.sub_configs)
    holders = [(vars(x), "quantization_config") for x in (config, *parts) if x is not None]
    holders.append((vars(model), "hf_quantizer"))
    hidden = [(owner, name, owner.pop(name)) for owner, name in holders if name in owner]
    config.quantization_config = dict(quantization_config)
    try:
        yield
    finally:
        del config.quantization_config
        for owner, name, value in hidden:
            owner[name] = value
