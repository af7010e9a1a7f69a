"""Starts one vLLM engine after another, and asks each for log-probabilities.

    tests/npu_double/run-vllm tests/serving/engines.py

Each line of the input names a folder, which has a checkpoint in `model` and a `request.json`.
The folder gets a `log` and, if the engine works, a `result.json`.
Importing vLLM takes longer than running a tiny model, so each engine is a fork of this process.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
from pathlib import Path

import npu_double
import vllm
from vllm.model_executor.models import registry

FINISHED = "an engine has finished"
SLOW_TO_IMPORT = (
    "vllm.entrypoints.llm",
    "vllm_ascend.worker.worker",
    "vllm_ascend.worker.v2.model_runner",
)


def observe(model):
    """In each worker: the weights' types and shapes, and what was launched since the last call."""
    from npu_double import graphs

    ours = [x for x in npu_double.launches if x.kernel.__module__.startswith("torch_fp8_ascend")]
    npu_double.launches.clear()
    return {
        "dtypes": {name: str(weight.dtype) for name, weight in model.named_parameters()},
        "shapes": {name: list(weight.shape) for name, weight in model.named_parameters()},
        "graph_ops": len(graphs._tasks),
        "kernels": sorted(set(map(as_compiled, ours))),
    }


def as_compiled(launch):
    """What Triton compiles anew for: constants, types, and whether a number is 1 or 16 n."""
    constants = launch.kernel.__annotations__

    def key(name, value):
        if type(value) is int and "constexpr" not in str(constants.get(name)):
            return "1" if value == 1 else "n" if value % 16 else "16n"
        return "float" if type(value) is float else value

    arguments = ", ".join(f"{name}={key(name, x)}" for name, x in launch.arguments.items())
    return f"{launch.kernel.__name__}({arguments})"


def answer(folder):
    os.chdir(folder)  # vllm-ascend writes files there
    with open("log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    request = json.loads(Path("request.json").read_text())
    os.environ |= request["variables"]
    llm = vllm.LLM(os.path.abspath("model"), **request["options"])
    at_start = llm.apply_model(observe)
    sampling = vllm.SamplingParams(**request["sampling"])
    answers = [
        llm.generate([{"prompt_token_ids": x} for x in batch], sampling, use_tqdm=False)
        for batch in request["batches"]
    ]
    outputs = [answer.outputs[0] for batch in answers for answer in batch]
    result = {
        "tokens": [list(output.token_ids) for output in outputs],
        "logprobs": [
            [[step[token].logprob for token in sorted(step)] for step in output.logprobs]
            for output in outputs
        ],
        "at_start": at_start,
        "in_service": llm.apply_model(observe),
    }
    Path("result.json").write_text(json.dumps(result))
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    # vLLM would start Python again, only to import the model's class.
    registry._run_in_subprocess = lambda inspect: inspect()
    vllm.platforms.current_platform.pre_register_and_update()
    for module in SLOW_TO_IMPORT:
        importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        engine = multiprocessing.get_context("fork").Process(target=answer, args=[line.strip()])
        engine.start()
        engine.join()
        print(FINISHED, flush=True)
