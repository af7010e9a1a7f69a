"""What the contribution holds: our files under torch_npu's names, and the lines that call them."""

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pruning

ROOT = Path(__file__).resolve().parents[1]
OURS = ROOT / "torch_fp8_ascend"
STARTUP = ROOT / "_torch_fp8_ascend_startup.py"
TESTS = ROOT / "tests"
OVERLAY = ROOT / "upstream" / "overlay"

NAME = "_scaled_fp8"
LAST_CHANGE = 3
# The change that brings each part of the package. A part that is not listed is not contributed.
_CHANGES = {
    **dict.fromkeys(("scaling", "reference", "kernels", "backends"), 1),
    **dict.fromkeys(("testing", "runtime", "ops", "lowerings", "patches.py", "_startup.py"), 2),
    **dict.fromkeys(("switch.py", "cli", "diagnostics", "__init__.py", "__main__.py"), LAST_CHANGE),
}
# Hopper, and the commands that need tqdm or `nn`, with the modules that do their work.
_LEFT_OUT = (
    "backends/hopper",
    *(f"cli/{name}.py" for name in ("report", "stress", "tune")),
    *(f"diagnostics/{name}" for name in ("benchmark", "stress")),
    *(f"diagnostics/{name}.py" for name in ("model_shapes", "timing", "tuner")),
)
# These also serve the parts that are left out, so they are cut to what the rest uses.
_SHARED = (Path("patches.py"), Path("_startup.py"))
# How a test uses what is left out without importing it.
_UNWANTED_IN_TESTS = re.compile(
    r"\bfp8\.(nn|integrate)\b|\bMlp\b|main\(\['(report|stress|tune)'"
    r"|\b(from|import) (accelerate|compressed_tensors|peft|safetensors|transformers|vllm)"
)
_TESTED = ("backends", "ops", "lowerings", "runtime")

# In this order. No op, setting or cache keeps its name, so both copies can share a process.
_RENAMES = {
    "_torch_fp8_ascend_startup": f"torch_npu.{NAME}._startup",
    "torch_fp8_ascend": f"torch_npu.{NAME}",
    "torch-fp8-ascend": "torch-npu",
    "fp8_ascend": "scaled_fp8",
    "TORCH_FP8_ASCEND": "TORCH_NPU_FP8",
    "TORCH_FP8_": "TORCH_NPU_FP8_",
}


class Insertion(NamedTuple):
    """Lines for one of torch_npu's own files, on either side of a line that it has."""

    path: str
    before: str
    anchor: str
    after: str


REGISTRATION = Insertion(
    "torch_npu/_init/core/optional_features.py",
    f'''\
def _enable_scaled_fp8_if_needed():
    """
    Serve torch._scaled_mm and its relatives with Triton kernels, unless TORCH_NPU_FP8=0.
    """
    from importlib.util import find_spec

    if os.getenv("TORCH_NPU_FP8") != "0" and find_spec("triton") is not None:
        from torch_npu.{NAME} import enable

        enable("npu")


''',
    "def _enable_optional_features():\n",
    "    _enable_scaled_fp8_if_needed()\n",
)


@functools.cache
def package_files() -> dict[Path, str]:
    """By their paths within the new package."""
    files = {
        path.relative_to(OURS): _renamed(path) for path in _sources(OURS) if _is_contributed(path)
    }
    files |= {Path("_startup.py"): _renamed(STARTUP), Path("__init__.py"): _public_names()}
    for shared in _SHARED:
        rest = "".join(text for path, text in (files | test_files()).items() if path != shared)
        owner = rf"\b{shared.stem}(?:\.(\w+)| import (\([^)]*|.*))"
        used = re.findall(r"\w+", " ".join(map("".join, re.findall(owner, rest))))
        files[shared] = pruning.without_unused(files[shared], used)
    return files


def change_of(package_file: Path) -> int:
    return _CHANGES[package_file.parts[0]]


@functools.cache
def test_files() -> dict[Path, str]:
    """By their paths within the new test folder. Helpers come with the tests that import them."""
    found = (path for folder in _TESTED for path in _sources(TESTS / folder))
    wanted = [x for x in found if x.name == "conftest.py" or "def test_" in _test_text(x)]
    chosen = _with_imports([TESTS / "conftest.py", *wanted])
    files = {
        _test_path(path): _rename(_test_text(path)) for path in chosen if TESTS in path.parents
    }
    return files | {
        Path(f"test{NAME}.py"): _renamed(OVERLAY / "run_suite.py"),
        Path("tests/processes.py"): _renamed(OVERLAY / "processes.py"),
        Path("pyproject.toml"): _pytest_settings(),
    }


def _sources(folder: Path) -> list[Path]:
    return sorted(folder.rglob("*.py"))


def _is_contributed(path: Path) -> bool:
    if OURS in path.parents:
        is_left_out = any(path.is_relative_to(OURS / part) for part in _LEFT_OUT)
        return path.relative_to(OURS).parts[0] in _CHANGES and not is_left_out
    is_tested = any(TESTS / name in path.parents for name in _TESTED)
    return path == STARTUP or path.parent == TESTS or is_tested


def _needs_what_is_left_out(node: ast.AST) -> bool:
    return not all(map(_is_contributed, _imports(node)))


@functools.cache
def _test_text(path: Path) -> str:
    """Without the tests of what is left out."""
    return pruning.without_uses(
        path.read_text(encoding="utf-8"),
        lambda x: _needs_what_is_left_out(x) or bool(_UNWANTED_IN_TESTS.search(ast.unparse(x))),
    )


def _renamed(path: Path) -> str:
    return _rename(path.read_text(encoding="utf-8"))


def _rename(text: str) -> str:
    for ours, theirs in _RENAMES.items():
        text = text.replace(ours, theirs)
    return re.sub(r"\b(tests(?:\.\w+)*\.)test_(\w+)", r"\1\2_test", text)


def _test_path(path: Path) -> Path:
    """torch_npu's CI runs each test_*.py as a script, and pytest also collects *_test.py."""
    return path.relative_to(ROOT).with_name(re.sub(r"^test_(\w+)", r"\1_test", path.name))


def _public_names() -> str:
    """Our `__init__.py` without its side effects: torch_npu decides when to enable the ops."""
    lines = ['"""FP8 scaled GEMM: Triton kernels, aten overrides and Inductor lowerings."""', ""]
    names = []
    for node in ast.parse((OURS / "__init__.py").read_bytes()).body:
        is_part = isinstance(node, ast.ImportFrom) and f"{OURS.name}." in f"{node.module}"
        if isinstance(node, ast.ImportFrom) and is_part and not _needs_what_is_left_out(node):
            lines.append(_rename(ast.unparse(node)))
            names += [alias.asname or alias.name for alias in node.names]
    listed = [f'    "{name}",' for name in sorted(names)]
    return "\n".join([*lines, "", "__all__ = [", *listed, "]", ""])


def _pytest_settings() -> str:
    tables = re.split(r"(?m)^(?=\[)", _renamed(ROOT / "pyproject.toml"))
    return next(table for table in tables if table.startswith("[tool.pytest")).strip() + "\n"


def _with_imports(paths: Iterable[Path]) -> set[Path]:
    """These files, and the files of this repository that they need. The package counts as whole."""
    found, waiting = set(), set(paths)
    while waiting:
        found.add(path := waiting.pop())
        if TESTS in path.parents and path.suffix == ".py":
            waiting |= _imports_of_test(path) - found
    return found


@functools.cache
def _imports_of_test(path: Path) -> set[Path]:
    return _imports(ast.parse(_test_text(path)))


def _imports(code: ast.AST) -> set[Path]:
    stems = (ROOT.joinpath(*module.split(".")) for module in _imported_names(code))
    files = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
    return {file for file in files if file.is_file()}


def _imported_names(code: ast.AST) -> Iterator[str]:
    for node in ast.walk(code):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
