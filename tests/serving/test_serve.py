"""What a user types: `vllm serve`, with the variable and no edit."""

import json
import socket
import subprocess
import time
import urllib.request

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.processes import VLLM, environment, run
from tests.serving.cases import OLD_CHIP, Case, fp8
from tests.serving.checkpoints import VOCABULARY, assert_close, qwen3_moe
from tests.serving.conftest import variables

pytestmark = pytest.mark.vllm
PROMPT = [3, 4, 5]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def completion(port):
    body = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": VOCABULARY}
    body = json.dumps(body | {"ignore_eos": True, "return_tokens_as_token_ids": True}).encode()
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, body, headers)) as response:
        return json.load(response)["choices"][0]["logprobs"]


def test_a_completion_on_a_910b(tmp_path):
    Case(OLD_CHIP, qwen3_moe(), *fp8("block")).write(tmp_path)
    words = Tokenizer(models.WordLevel({str(x): x for x in range(VOCABULARY)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    port, log = free_port(), []
    options = f"""serve model --host 127.0.0.1 --port {port} --enforce-eager --max-model-len 32
        --max-num-seqs 2 --max-num-batched-tokens 32 --kv-cache-memory-bytes {2**22}
        --max-logprobs {VOCABULARY}"""
    chosen = variables(tmp_path) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(
        [VLLM, "-m", "vllm.entrypoints.cli.main", *options.split()],
        cwd=tmp_path,
        env=environment(**chosen, NPU_DOUBLE_SOC=OLD_CHIP),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as server:
        try:
            is_up = any(log.append(x) or "Application startup complete" in x for x in server.stdout)
            assert is_up, "".join(log[-60:])
            while server.poll() is None and not is_listening(port):  # it logs before it listens
                time.sleep(0.1)
            found = completion(port)
        finally:
            server.terminate()
            server.communicate()
    assert sum("torch_fp8_ascend serves these FP8 layers" in line for line in log) == 1
    tokens = [int(token.removeprefix("token_id:")) for token in found["tokens"]]
    steps = [[x[f"token_id:{i}"] for i in range(VOCABULARY)] for x in found["top_logprobs"]]
    assert_close(tmp_path / "plain", [(PROMPT, tokens, steps)], rounds=False)


def test_the_plugin_changes_nothing_without_the_variable_or_where_a_hook_has_moved(tmp_path):
    script = """if True:
        import os, sys, warnings
        from importlib.metadata import entry_points
        (plugin,) = entry_points(group="vllm.general_plugins", name="torch_fp8_ascend")
        plugin.load()()
        assert not {"torch", "vllm", "torch_fp8_ascend"} & set(sys.modules)

        from vllm.platforms import current_platform
        current_platform.pre_register_and_update()
        from vllm.model_executor.layers.quantization import get_quantization_config
        from vllm_ascend.quantization.method_adapters import AscendLinearMethod
        AscendLinearMethod.apply = lambda self, module, x: None
        os.environ["TORCH_FP8_ASCEND"] = "1"
        with warnings.catch_warnings(record=True) as caught:
            plugin.load()()
        from torch_fp8_ascend.diagnostics.advice import facts
        assert facts("npu")["vllm"] == "0.35.0 (tried on 0.35.0)"  # as doctor prints it
        print(get_quantization_config("fp8").__name__, caught[-1].message)
    """
    done = run(VLLM, "-c", script, cwd=tmp_path, NPU_DOUBLE_SOC=OLD_CHIP)
    assert done.returncode == 0, done.stderr[-3000:]
    said = done.stdout.splitlines()[-1]
    assert said.startswith("AscendFp8Config torch_fp8_ascend leaves this vLLM unchanged")
    assert "AscendLinearMethod.apply takes" in said and "tried on vllm 0.35.0 with" in said
