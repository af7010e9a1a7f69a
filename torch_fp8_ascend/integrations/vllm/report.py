"""The one log line that says what the plugin took over."""

from collections import Counter

from vllm.logger import init_logger

logger = init_logger("vllm.torch_fp8_ascend")  # vLLM prints only what is under its own name


class Report(Counter[str]):
    """Counts a model's layers by kind as they are made."""

    def log(self) -> None:
        layers = ", ".join(f"{count} {kind}" for kind, count in self.items())
        logger.info_once("torch_fp8_ascend serves these FP8 layers: %s", layers)
