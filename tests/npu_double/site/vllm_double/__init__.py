"""What vllm-ascend needs of CANN, beyond the NPU double. Nothing here touches FP8."""
