"""Peak memory of `from_pretrained` on a mixture of experts in FP8, with random weights."""

import argparse
import json
import multiprocessing
import re
import tempfile
import threading
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import torch_fp8_ascend as fp8

_GIB = 2**30


def write_checkpoint(folder: Path, layers: int) -> None:
    """Qwen3-30B-A3B's layers in its publisher's format, one to a file."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, vocab_size=32000, **sizes)
    config.dtype = torch.bfloat16
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {
            k: x.shape for k, x in transformers.Qwen3MoeForCausalLM(config).state_dict().items()
        }
    for key in [key for key in shapes if ".experts." in key]:
        (count, n, k), (stem, _, last) = shapes.pop(key), key.rpartition(".")
        names = ["down_proj"] if last == "down_proj" else ["gate_proj", "up_proj"]
        for expert in range(count):
            shapes |= {
                f"{stem}.{expert}.{x}.weight": torch.Size((n // len(names), k)) for x in names
            }
    files = {
        key: "part" + "".join(re.findall(r"\.\d+", key)[:1]) + ".safetensors" for key in shapes
    }
    index: dict[str, str] = {}
    for file in set(files.values()):
        tensors = {}
        for key in (key for key in shapes if files[key] == file):
            tensors[key] = torch.ones(shapes[key], dtype=torch.bfloat16)
            if key.endswith("_proj.weight"):
                codes = torch.randint(0, 100, shapes[key], dtype=torch.uint8)
                tensors[key] = codes.view(torch.float8_e4m3fn)
                tensors[f"{key}_scale_inv"] = torch.rand([size // 128 for size in shapes[key]])
        save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    text = json.dumps({"metadata": {}, "weight_map": index})
    (folder / "model.safetensors.index.json").write_text(text)


def host_bytes() -> int:
    """Without the pages of mapped files, which the system may drop at any time."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) * 1024


def measure(folder: Path) -> None:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        raise SystemExit("this needs an NPU, its double or a GPU")
    fp8.enable(device)
    fp8.integrate("transformers")
    model_class, memory = transformers.Qwen3MoeForCausalLM, torch.get_device_module(device)
    torch.empty(1, device=device)
    samples, done = [host_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(host_bytes())

    (watcher := threading.Thread(target=watch)).start()
    model = model_class.from_pretrained(folder, device_map=device.type)
    done.set()
    watcher.join()
    found = {
        "checkpoint": sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        "model on the device": sum(x.nbytes for x in model.state_dict().values()),
        "peak on the device": memory.max_memory_allocated(),
        "peak growth on the host": max(samples) - samples[0],
    }
    for name, size in found.items():
        print(f"{name}: {size / _GIB:.2f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="each takes 0.58 GiB")
    with tempfile.TemporaryDirectory() as name:
        # In another process, so that this one's heap starts small.
        arguments = Path(name), parser.parse_args().layers
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_checkpoint, arguments)
        measure(Path(name))
