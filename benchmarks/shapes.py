"""The (N, K) of the linear layers of public models, with QKV and gate-up projections fused."""

LAYERS = {
    "Llama-3-8B": {
        "qkv": (6144, 4096),
        "o": (4096, 4096),
        "up": (28672, 4096),
        "down": (4096, 14336),
    },
    "Llama-3-70B": {
        "qkv": (10240, 8192),
        "o": (8192, 8192),
        "up": (57344, 8192),
        "down": (8192, 28672),
    },
    "Qwen3-32B": {
        "qkv": (10240, 5120),
        "o": (5120, 8192),
        "up": (51200, 5120),
        "down": (5120, 25600),
    },
    "Qwen3-4B": {"qkv": (6144, 2560), "o": (2560, 4096), "up": (19456, 2560), "down": (2560, 9728)},
}

EVERY_LAYER = {
    f"{model} {name}": shape for model, layers in LAYERS.items() for name, shape in layers.items()
}

# The (experts, N, K) on one device, with the experts spread over eight.
EXPERTS = {
    "DeepSeek-V3 up": (32, 4096, 7168),
    "DeepSeek-V3 down": (32, 7168, 2048),
    "Qwen3-235B up": (16, 3072, 4096),
    "Qwen3-235B down": (16, 4096, 1536),
    "Qwen3-30B up": (16, 1536, 2048),
    "Qwen3-30B down": (16, 2048, 768),
}

# The experts, those that each token takes, and the hidden and intermediate sizes. The last two are
# one device's share, of four and of eight.
MIXTURES = {
    "Qwen3-30B": (128, 8, 2048, 768),
    "Qwen3-235B": (32, 2, 4096, 1536),
    "DeepSeek-V3": (32, 1, 7168, 2048),
}
