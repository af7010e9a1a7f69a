"""Convert a Hugging Face language model to FP8, and compare it with the bf16 original."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fp8_ascend as fp8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="rowwise")
    parser.add_argument("--activations", default="dynamic", help="or static, or weight_only")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--new-tokens", type=int, default=12)
    parser.add_argument("--loss-tokens", type=int, default=256)
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    fp8.enable(device)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    # Two chapters of Python's own manual, which every installation has.
    test, calibration = (
        tokenizer(" ".join(topics[name].split()), return_tensors="pt")
        .input_ids[:, : options.loss_tokens]
        .to(device)
        for name in ("objects", "exceptions")
    )
    with torch.no_grad():
        bf16_loss = model(test, labels=test).loss.item()
        calibrate = (lambda model: model(calibration)) if options.activations == "static" else None
        fp8.nn.convert(model, options.recipe, activations=options.activations, calibrate=calibrate)
        with fp8.record() as calls:
            loss = model(test, labels=test).loss.item()

    layers = [layer for layer in model.modules() if isinstance(layer, fp8.nn.Linear)]
    size = sum(layer.weight.nbytes + layer.weight_scale.nbytes for layer in layers)
    bf16_size = sum(2 * layer.weight.numel() for layer in layers)
    print(f"{len(layers)} layers on {device}; paths: {sorted({call.path for call in calls})}")
    print(f"weights and scales: {size:,} bytes, {size / bf16_size:.1%} of bf16's")
    print(f"loss on {test.shape[1]} tokens: {loss:.4f}, bf16 {bf16_loss:.4f}", end=", ")
    print(f"{loss / bf16_loss - 1:+.1%}")
    if options.new_tokens:
        print(f"answer: {answer(model, tokenizer, options.prompt, options.new_tokens)!r}")


def answer(model: Any, tokenizer: Any, prompt: str, new_tokens: int) -> str:
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    tokens = model.generate(**chat, max_new_tokens=new_tokens, do_sample=False)
    return tokenizer.decode(tokens[0, chat["input_ids"].shape[1] :], skip_special_tokens=True)


if __name__ == "__main__":
    main()
