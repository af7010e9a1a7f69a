import json
import os
import subprocess

import pytest

from tests.processes import ROOT, VLLM, environment
from tests.serving.cases import FINISHED


class Engines:
    """For each chip, a process that has imported vLLM and forks an engine for each case."""

    def __init__(self):
        self.processes = {}

    def answer(self, case, folder):
        """The result, or None if the engine failed; and its log."""
        case.write(folder)
        if case.chip not in self.processes:
            self.processes[case.chip] = subprocess.Popen(
                [VLLM, ROOT / "tests/serving/engines.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                bufsize=1,
                cwd=folder,
                env=environment(**variables(folder), NPU_DOUBLE_SOC=case.chip),
            )
        process = self.processes[case.chip]
        print(folder, file=process.stdin)
        assert any(FINISHED in line for line in process.stdout), "vLLM could not be imported"
        result = folder / "result.json"
        return json.loads(result.read_text()) if result.exists() else None, (
            folder / "log"
        ).read_text()

    def close(self):
        for process in self.processes.values():
            process.communicate()


def variables(folder):
    cache = os.environ["XDG_CACHE_HOME"]  # every engine and rank shares it
    caches = {"VLLM_CACHE_ROOT": f"{cache}/vllm", "VLLM_CONFIG_ROOT": str(folder)}
    return caches | {"TORCH_FP8_ASCEND": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


@pytest.fixture(scope="session")
def engines():
    yield (started := Engines())
    started.close()
