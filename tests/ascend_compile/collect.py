"""Saves the jobs of some families of kernels. Runs on the double: collect.py OUTPUT FAMILY..."""

import gc
import json
import sys
from pathlib import Path

from tests.ascend_compile import (
    core,
    drawn,
    shipped,
    shipped_blocks,
    shipped_bytes,
    shipped_forms,
    shipped_layers,
)

if __name__ == "__main__":
    gc.set_threshold(100_000)  # as in conftest.py
    modules = core, drawn, shipped, shipped_blocks, shipped_bytes, shipped_forms, shipped_layers
    families = {name: x for module in modules for name, x in vars(module).items()}
    jobs = [job for name in sys.argv[2:] for job in families[f"{name}_jobs"]()]
    Path(sys.argv[1]).write_text(json.dumps(jobs))
