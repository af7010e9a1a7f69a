"""The deployments that are served: a model, its checkpoint, a chip, and vLLM's options."""

import json
import shutil
from dataclasses import dataclass, field

from tests.serving import checkpoints
from tests.serving.checkpoints import (
    VOCABULARY,
    compressed_tensors_config,
    deepseek_v3,
    fp8_config,
    llama,
    qwen3_moe,
)

FINISHED = "an engine has finished"  # as engines.py prints it
OLD_CHIP, NEW_CHIP = "Ascend910B4", "Ascend950PR_9599"
SMALL_ENGINE = {
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 48,
    "kv_cache_memory_bytes": 2**22,
    "max_logprobs": VOCABULARY,
    "enforce_eager": True,
}
# Steps of 5, 1, 33 and 2 tokens.
BATCHES = [[[5, 6, 7, 8, 9]], [[3, 4, 5], list(range(10, 40))]]
SAMPLING = {"max_tokens": 3, "temperature": 0, "logprobs": VOCABULARY, "ignore_eos": True}

TWO_RANKS = {"tensor_parallel_size": 2}
EXPERT_PARALLEL = TWO_RANKS | {"enable_expert_parallel": True}
GRAPHS = {
    "enforce_eager": False,
    "compilation_config": {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": [1, 4]},
}


@dataclass
class Case:
    chip: str
    config: object
    quantization: dict | None  # None for a 16-bit checkpoint
    schemes: dict  # as `quantize_folder` takes them
    serves: str = ""  # the end of the log line
    options: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    shapes: dict = field(default_factory=dict)  # of some parameters of the first layer

    def write(self, folder):
        checkpoints.write_16_bit(folder / "plain", self.config)
        if self.quantization is None:
            shutil.copytree(folder / "plain", folder / "model")
        else:
            checkpoints.quantize_folder(
                folder / "plain", folder / "model", self.quantization, self.schemes
            )
        request = {"options": SMALL_ENGINE | self.options, "variables": self.variables}
        request |= {"batches": BATCHES, "sampling": SAMPLING | {"detokenize": False}}
        (folder / "request.json").write_text(json.dumps(request))


def fp8(strategy, activations="dynamic", skipped=None):
    schemes = {skipped: None} if skipped else {}
    config = fp8_config(strategy, activations, [f"model.layers.0.{x}" for x in schemes])
    return config, schemes | {"_proj": (strategy, activations)}


def compressed_tensors(schemes):
    return compressed_tensors_config({f"re:.*{name}": x for name, x in schemes.items()}), schemes


SERVED = {
    "910B, blocks that merged layers cut, a skipped layer": Case(
        OLD_CHIP,
        llama(),
        *fp8("block", skipped="mlp.down_proj"),
        "3 linear (128x128, weight_only)",
    ),
    "910B, blocks, a mixture in graphs": Case(
        OLD_CHIP,
        qwen3_moe(),
        *fp8("block"),
        "2 linear (128x128, weight_only), 1 expert (128x128, weight_only)",
        GRAPHS,
    ),
    "910B, blocks, DeepSeek-V3, expert parallel": Case(
        OLD_CHIP,
        deepseek_v3(moe_intermediate_size=256),
        *fp8("block"),
        "5 linear (128x128, weight_only), 1 expert (128x128, weight_only)",
        EXPERT_PARALLEL,
    ),
    "910B, static per tensor, tensor parallel": Case(
        OLD_CHIP,
        qwen3_moe(moe_intermediate_size=96),
        *fp8("tensor", "static"),
        "2 linear (tensorwise, weight_only), 1 expert (tensorwise, weight_only)",
        TWO_RANKS,
    ),
    "910B, a 16-bit mixture": Case(
        OLD_CHIP,
        qwen3_moe(),
        None,
        {},
        "2 linear (tensorwise, weight_only), 1 expert (tensorwise, weight_only)",
        {"quantization": "fp8"},
    ),
    "950, blocks, tensor parallel": Case(
        NEW_CHIP,
        qwen3_moe(),
        *fp8("block"),
        "2 linear (128x128, dynamic), 1 expert (128x128, dynamic)",
        TWO_RANKS,
    ),
    "950, static per tensor, expert parallel": Case(
        NEW_CHIP,
        qwen3_moe(),
        *fp8("tensor", "static"),
        "2 linear (tensorwise, static), 1 expert (tensorwise, static)",
        EXPERT_PARALLEL,
    ),
    "950, compressed-tensors of four kinds": Case(
        NEW_CHIP,
        llama(hidden_size=256, num_attention_heads=2),
        *compressed_tensors(
            {
                "[qkv]_proj": ("tensor", "static"),
                "o_proj": ("block", "dynamic"),
                "(gate|up)_proj": ("group", "weight_only"),
                "down_proj": ("channel", "dynamic"),
            }
        ),
        "1 linear (tensorwise, static), 1 linear (128x128, dynamic), "
        "1 linear (1x128, weight_only), 1 linear (rowwise, dynamic)",
    ),
    "950, compressed-tensors, DeepSeek-V3 in graphs": Case(
        NEW_CHIP,
        deepseek_v3(),
        compressed_tensors_config(
            {"re:.*o_proj": ("tensor", "dynamic"), "Linear": ("channel", "dynamic")}
        ),
        {"o_proj": ("tensor", "dynamic"), "_proj": ("channel", "dynamic")},
        "4 linear (rowwise, dynamic), 1 linear (tensorwise, dynamic), 1 expert (rowwise, dynamic)",
        GRAPHS,
        # Its inputs are declared by token, and one scale would give all tokens one too.
        shapes={"self_attn.o_proj.weight_scale": [128, 1]},
    ),
    "950, a 16-bit mixture into blocks": Case(
        NEW_CHIP,
        qwen3_moe(),
        None,
        {},
        "2 linear (128x128, dynamic), 1 expert (128x128, dynamic)",
        {"quantization": "fp8_per_block"},
    ),
}
