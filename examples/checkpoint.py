"""Load a downloaded FP8 language model with no bf16 copy, and continue a text."""

import argparse
import collections

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import torch_fp8_ascend as fp8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="with config.json, the tokenizer and the safetensors files")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--new-tokens", type=int, default=12)
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    fp8.enable(device)

    config = AutoConfig.from_pretrained(options.folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    fp8.nn.load_checkpoint(model, options.folder).to(device).eval()

    layers = [layer for layer in model.modules() if isinstance(layer, fp8.nn.Linear)]
    schemes = collections.Counter((layer.recipe, layer.activations) for layer in layers)
    for (recipe, activations), count in schemes.items():
        print(f"{count} layers: {recipe}, {activations}")
    tokenizer = AutoTokenizer.from_pretrained(options.folder)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)
    tokens = model.generate(**prompt, max_new_tokens=options.new_tokens, do_sample=False)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
