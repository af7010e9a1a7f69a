"""Load an FP8 model with `from_pretrained`, and ask it a question.

A model that is not in FP8 is first converted, and saved in the folder that --save names.
"""

import argparse
import collections

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_fp8_ascend as fp8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--save", metavar="FOLDER", help="convert the model, and save it here")
    parser.add_argument("--question", default="What is the capital of France?")
    parser.add_argument("--new-tokens", type=int, default=12)
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    fp8.enable(device)
    fp8.integrate("transformers")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if options.save:
        wide = AutoModelForCausalLM.from_pretrained(options.model)
        fp8.nn.convert(wide).save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
    model = AutoModelForCausalLM.from_pretrained(options.save or options.model, device_map=device)

    ours = (x for x in model.modules() if isinstance(x, fp8.nn.Linear | fp8.nn.Experts))
    schemes = collections.Counter((x.recipe, x.activations) for x in ours)
    for (recipe, activations), count in schemes.items():
        print(f"{count} layers on {model.device}: {recipe}, {activations}")
    chat = [{"role": "user", "content": options.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to(device), max_new_tokens=options.new_tokens, do_sample=False)
    print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
