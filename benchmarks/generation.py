"""Decode speed and device memory of `generate`, on models of real width with random weights.

Compiling takes far longer than timing. So processes load, compile and warm up side by side, and
then take turns on a quiet device.
"""

import argparse
import collections
import contextlib
import csv
import importlib
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import torch_fp8_ascend as fp8
from benchmarks import timing

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-8B": _QWEN3
    | {"model_type": "qwen3", "hidden_size": 4096, "num_key_value_heads": 8}
    | {"intermediate_size": 12288},
    "Qwen3-30B-A3B": _QWEN3
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_key_value_heads": 4}
    | {"moe_intermediate_size": 768, "num_experts": 128}
    | {"num_experts_per_tok": 8, "norm_topk_prob": True},
}
BATCHES, MODES, SIDES = (1, 16), ("eager", "compiled"), ("bf16", "transformers", "ours")
FIGURES = ("tokens_per_second", "weights_gib", "peak_gib")
COLUMNS = ("model", "layers", "batch", "mode", "side", *FIGURES, "machine")
PROMPT, NEW_TOKENS, CHECKED_TOKENS, REPEATS, REPEAT_SECONDS = 32, 64, 4, 3, 0.15
# Relative to the logits' norm. Random layers amplify FP8's rounding, and unrelated logits give 1.4.
MOST_ERROR = 0.5
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "2",  # the processes share the cores
    "TORCHINDUCTOR_COMPILE_THREADS": "4",
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",  # a cached graph leaves no record of its kernels
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}


@dataclass(frozen=True)
class Job:
    model: str
    layers: int
    folder: Path
    side: str = "checkpoint"
    batches: tuple[int, ...] = BATCHES
    peer_path: str | None = None

    def say(self, *words: object) -> None:
        print(f"{time.strftime('%X')} {self.model}, {self.side}:", *words, flush=True)

    @contextlib.contextmanager
    def reporting(self, *what: object) -> Iterator[None]:
        """A failure costs only its own figure, which stays empty."""
        try:
            yield
        except Exception as error:
            detail = traceback.format_exc(-6)[-1500:] if self.side == "ours" else repr(error)[:300]
            self.say(*what, "FAILED:", detail)


def tokens() -> torch.Tensor:
    shape = max(BATCHES), PROMPT + CHECKED_TOKENS
    return torch.randint(1000, shape, generator=torch.Generator().manual_seed(0))


def build(job: Job) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**MODELS[job.model], num_hidden_layers=job.layers)
    torch.manual_seed(0)  # every process gets the same weights
    with timing.accelerator():
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@torch.no_grad()
def write_checkpoint(job: Job) -> None:
    model = build(job)
    logits = model(tokens()[:, :-1].to(model.device), logits_to_keep=CHECKED_TOKENS).logits
    fp8.enable(model.device)
    fp8.nn.convert(model, "128x128").save_pretrained(job.folder)
    torch.save(logits.cpu(), job.folder / "logits.pt")
    job.say("written")


def load(job: Job, parent: Connection) -> Any:
    if job.side == "bf16":
        return build(job)
    if job.side == "transformers" and job.peer_path:
        sys.path.insert(0, job.peer_path)
    import transformers

    # The slow imports come first, while the checkpoint is being written.
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.for_model("qwen3"))]
    if job.side == "ours":
        fp8.enable(timing.accelerator())
        fp8.integrate("transformers")
    importlib.import_module("torch._inductor.compile_fx")

    parent.recv()
    device = timing.accelerator().type
    model = transformers.AutoModelForCausalLM.from_pretrained(job.folder, device_map=device)
    job.say("loaded with transformers", transformers.__version__)
    return model


class Case:
    """One way to call `generate`. Making it compiles it and warms it up."""

    def __init__(self, job: Job, model: Any, batch: int, mode: str, experts: str) -> None:
        from transformers import CompileConfig, StaticCache

        self.model, self.batch, self.mode, self.experts = model, batch, mode, experts
        self.options: dict[str, Any] = {}
        if mode == "compiled":  # one cache for all calls, since the graph holds its addresses
            cache = StaticCache(model.config, PROMPT + NEW_TOKENS)
            # A peer that breaks the graph in every layer would keep the others waiting for minutes.
            config = CompileConfig(fullgraph=job.side == "transformers", dynamic=False)
            config._compile_all_devices = True  # or an NPU would stay eager, in silence
            self.options = {"past_key_values": cache, "compile_config": config}
        counts = torch._dynamo.utils.counters["inductor"]
        skips, script = counts["cudagraph_skips"], tokens().tolist()
        with fp8.record() as notes:
            # All sides are fed the same tokens, so that their decode steps can be compared.
            logits = self.generate(
                max_new_tokens=CHECKED_TOKENS,
                prefix_allowed_tokens_fn=lambda row, ids: [script[row][len(ids)]],
                return_dict_in_generate=True,
                output_logits=True,
            ).logits
        self.logits = torch.stack(logits, 1).cpu()
        self.paths = collections.Counter(note.path for note in notes)
        self.skipped_graphs = counts["cudagraph_skips"] > skips
        memory = torch.get_device_module(model.device)
        memory.empty_cache()
        memory.reset_peak_memory_stats()
        self.rate()
        self.peak = memory.max_memory_reserved()  # a replayed graph's memory is never "allocated"

    def generate(self, **options: Any) -> Any:
        if self.mode == "compiled":
            self.options["past_key_values"].reset()
        prompt = tokens()[: self.batch, :PROMPT].to(self.model.device)
        options |= self.options | {"attention_mask": torch.ones_like(prompt), "do_sample": False}
        with contextlib.ExitStack() as stack:
            if self.experts == "grouped_mm":  # left alone, `generate` decodes with batched_mm
                switch = "_optimize_model_for_decode"
                stack.enter_context(mock.patch.object(self.model, switch, contextlib.nullcontext))
            return self.model.generate(prompt, **options)

    def rate(self) -> float:
        """`generate` waits for each token. The first two stamps may still overlap the prefill."""
        stamps: list[float] = []

        def stamp(*_: object, **__: object) -> bool:
            stamps.append(time.perf_counter())
            return len(stamps) > 3 and stamps[-1] - stamps[1] > REPEAT_SECONDS

        self.generate(max_new_tokens=NEW_TOKENS, stopping_criteria=[stamp])
        return self.batch * (len(stamps) - 2) / (stamps[-1] - stamps[1])

    def measure(self, job: Job) -> tuple[float, float, float]:
        rate = statistics.median(self.rate() for _ in range(REPEATS))
        wide = torch.load(job.folder / "logits.pt")[: self.batch].float()
        error = float(((self.logits - wide).norm(dim=(0, 2)) / wide.norm(dim=(0, 2))).max())
        found = f"{rate:.0f} tokens/s, logits off by {error:.3f}, our paths {dict(self.paths)}"
        job.say(self.batch, self.mode, self.experts, found)
        if not error < MOST_ERROR:
            raise RuntimeError("the logits are too far from bf16's")
        if self.skipped_graphs:
            raise RuntimeError("Inductor made no CUDA graph")
        # The prefill is always eager, so only the compiler's notes speak for a compiled step.
        proof = {"triton"} if self.mode == "eager" else {"template", "fusion", "eager op"}
        ours = self.paths.keys() & proof and not self.paths.keys() & {"stock", "torch"}
        if not (ours if job.side == "ours" else not self.paths):
            raise RuntimeError("the wrong side's kernels ran")
        weights = sum(x.nbytes for x in self.model.state_dict().values())
        return round(rate, 1), round(weights / 2**30, 2), round(self.peak / 2**30, 2)


def work(job: Job, parent: Connection) -> None:
    # cuDNN's attention builds a plan for each new length, which eager decoding would be timed for.
    torch.backends.cuda.enable_cudnn_sdp(False)
    cases, is_mixture = [], "num_experts" in MODELS[job.model]
    kinds = ("grouped_mm", "batched_mm") if is_mixture and job.side == "bf16" else ("",)
    with job.reporting("loading"):
        model = load(job, parent)
        for mode, batch, experts in itertools.product(MODES, job.batches, kinds):
            with job.reporting(batch, mode, experts):
                cases.append(Case(job, model, batch, mode, experts))
    job.say(*job.batches, "ready; graph breaks:", [*torch._dynamo.utils.counters["graph_break"]])
    parent.send("ready")
    while parent.recv() != "your turn":
        pass
    best: dict[tuple[int, str], tuple[float, ...]] = {}
    for case in cases:
        with job.reporting(*(key := (case.batch, case.mode))):
            best[key] = max(case.measure(job), best.get(key, ()))
    parent.send(best)
    with contextlib.suppress(EOFError):
        parent.recv()  # an exit would disturb the next turn


def answer(pipe: Connection, message: str, deadline: float) -> Any:
    """None from a process that has died or is late."""
    with contextlib.suppress(EOFError, OSError):
        if message:
            pipe.send(message)
        if pipe.poll(max(deadline - time.monotonic(), 0)):
            return pipe.recv()
    return None


def run(jobs: list[Job], patience: float) -> Iterator[tuple[Job, dict[Any, Any]]]:
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + patience
    sources = dict.fromkeys(Job(job.model, job.layers, job.folder) for job in jobs)
    writers = {x.model: context.Process(target=write_checkpoint, args=(x,)) for x in sources}
    workers, pipes = {}, {}
    for writer in writers.values():
        writer.start()
    try:
        for job in jobs:
            pipes[job], theirs = context.Pipe()
            workers[job] = context.Process(target=work, args=(job, theirs))
            workers[job].start()
            theirs.close()  # or a dead process would look like a slow one
        for job in jobs:
            writers[job.model].join(max(deadline - time.monotonic(), 0))
            with contextlib.suppress(OSError):
                pipes[job].send("the checkpoint is written")
        for job in jobs:
            if not answer(pipes[job], "", deadline):
                job.say(*job.batches, "FAILED: the process died or was not ready in time")
                workers[job].kill()
                workers[job].join()
        for job in jobs:
            figures = answer(pipes[job], "your turn", time.monotonic() + patience / 4)
            if figures is None:
                workers[job].kill()
            yield job, figures or {}
    finally:
        for pipe in pipes.values():
            pipe.close()
        deadline = time.monotonic() + 3
        for process in *writers.values(), *workers.values():
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()


def table(path: str | Path) -> str:
    """One row for each case, with the sides next to each other."""
    cases: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            rate, weights, peak = (row[name] for name in FIGURES)
            cell = rate and f"{float(rate):,.0f} ({float(weights):.1f}, {float(peak):.1f})"
            cases[tuple(row[name] for name in COLUMNS[:4])][row["side"]] = cell
    sides = [f"{side}: tokens/s (weights, peak GiB)" for side in SIDES]
    lines = [["Model", "Layers", "Batch", "Mode", *sides], ["---"] * (4 + len(SIDES))]
    lines += [[*case, *(cells.get(x) or "-" for x in SIDES)] for case, cells in cases.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--layers", type=int, default=4, help="over 8 do not fit in 80 GB")
    parser.add_argument("--peer-path", help="a folder with another transformers, for its FP8 side")
    parser.add_argument("--patience", type=float, default=240, help="seconds to get ready in")
    options = parser.parse_args()
    os.environ.update(_ENVIRONMENT | dict(os.environ))
    options.out.mkdir(parents=True, exist_ok=True)
    path, machine, complete = options.out / "generation.csv", timing.describe_machine(), True
    with tempfile.TemporaryDirectory() as folder, path.open("w", 1, newline="") as file:
        jobs = [
            Job(model, options.layers, Path(folder, model), side, batches, options.peer_path)
            for model, side in itertools.product(MODELS, SIDES)
            # Each batch is a compilation, so it gets a process, as far as memory allows.
            for batches in ([BATCHES] if side == "transformers" else zip(BATCHES))
        ]
        (rows := csv.writer(file, lineterminator="\n")).writerow(COLUMNS)
        for job, figures in run(jobs, options.patience):
            for case in itertools.product(job.batches, MODES):
                found = figures.get(case, [""] * len(FIGURES))
                rows.writerow([job.model, job.layers, *case, job.side, *found, machine])
                complete &= case in figures or job.side == "transformers"
    print(table(path))
    if not complete:
        sys.exit("A figure of ours or of bf16's is missing: see FAILED above.")


if __name__ == "__main__":
    main()
