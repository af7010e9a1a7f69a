"""Metadata is in pyproject.toml. This adds the one file that it cannot describe, a `.pth`."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# `import torch_npu` turns torch's entry points off while it imports torch. A script that starts
# with it would ignore TORCH_FP8_ASCEND=1, unless the interpreter already watches for that import.
STARTUP = (
    'import os; os.environ.get("TORCH_FP8_ASCEND") == "1" '
    'and __import__("_torch_fp8_ascend_startup").autoload()\n'
)


class BuildWithStartupFile(build_py):
    def run(self):
        super().run()
        install = self.get_finalized_command("install")
        root = install.install_lib if self.editable_mode else self.build_lib
        Path(root, "torch_fp8_ascend.pth").write_text(STARTUP)


setup(cmdclass={"build_py": BuildWithStartupFile})
