"""upstream/contribute.py on small stand-ins for torch_npu's trees."""

import ast
import re
import sys

import pytest

from tests.processes import ROOT, run

pytestmark = pytest.mark.host

FEATURES = "torch_npu/_init/core/optional_features.py"
KERNEL = "torch_npu/_scaled_fp8/kernels/__init__.py"
CHECKOUT = {
    "torch_npu/__init__.py": "",
    FEATURES: "import os\n\n\ndef _enable_optional_features():\n    pass\n",
    "version.txt": "# 1.0\n2.15.0\n2.13.0\n",
    "setup.py": """import glob, os
BASE_DIR = os.path.dirname(__file__)
print(*glob.glob(
        os.path.join(BASE_DIR, "torch_npu", '**/*.py'),
        recursive=True) + glob.glob(
        os.path.join(BASE_DIR, "torch_npu", '**/*.yaml'),
        recursive=True), sep="\\n")
""",
}


@pytest.fixture
def tree(tmp_path):
    for name, text in CHECKOUT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def contribute(*arguments):
    return run(sys.executable, ROOT / "upstream" / "contribute.py", *arguments)


def git(tree, *arguments):
    done = run("git", "-c", "user.name=t", "-c", "user.email=t@invalid", *arguments, cwd=tree)
    assert done.returncode == 0, done.stderr
    return done.stdout


def snapshot(tree):
    return {path: path.read_bytes() for path in tree.rglob("*") if path.is_file()}


def imported_modules(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return {x.module for x in nodes if isinstance(x, ast.ImportFrom) and x.module}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.module, alias.name) for alias in node.names)


def defines(stem, name):
    source = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    if source.name == "processes.py" or (stem / name).is_dir() or (stem / f"{name}.py").exists():
        return True
    return bool(re.search(rf"\b{name}\b", source.read_text()))


def test_the_stack_is_three_diffs_that_each_stand_alone(tree):
    git(tree, "init")
    git(tree, "add", ".")
    stack = []
    for through in "123":
        git(tree, "commit", "--all", "--message=-")
        assert contribute(tree, "--through", through).returncode == 0
        assert "??" not in git(tree, "status", "--short")
        stack.append(git(tree, "diff", "--name-only").split())
        for path in tree.rglob("*.py"):
            for module in imported_modules(path):
                if module.startswith(("torch_npu._scaled_fp8", "tests.")):
                    folder = tree / "test/_scaled_fp8" if module.startswith("tests.") else tree
                    stem = folder.joinpath(*module.split("."))
                    assert stem.is_dir() or stem.with_suffix(".py").exists(), (path, module)
    assert KERNEL in stack[0] and "torch_npu/_scaled_fp8/ops/__init__.py" in stack[1]
    assert [name for name in stack[2] if name in CHECKOUT] == [FEATURES]

    packaged = run(sys.executable, tree / "setup.py").stdout.splitlines()
    assert set(packaged) == set(map(str, snapshot(tree / "torch_npu")))
    tests = tree / "test" / "_scaled_fp8"
    assert [path.name for path in tests.rglob("test_*.py")] == ["test_scaled_fp8.py"]
    assert {path.parent.name for path in tests.rglob("*_test.py")} == {
        "ops",
        "lowerings",
        "backends",
        "runtime",
    }
    written = b"".join(snapshot(tree / "torch_npu").values()) + b"".join(snapshot(tests).values())
    assert b"fp8_ascend" not in written.lower()
    package = b"".join(snapshot(tree / "torch_npu").values()).lower()
    assert not re.findall(rb"hopper|inline_asm|descriptor|\btma|\bpdl|wgmma|ptx\b", package)
    assert b"hopper" not in written.lower()


def test_only_what_torch_npu_would_want_is_there_and_it_is_whole(tree):
    assert contribute(tree).returncode == 0
    package, tests = tree / "torch_npu/_scaled_fp8", tree / "test/_scaled_fp8"
    needs = {"torch", "torch_npu", "triton", "numpy", "sympy", "ml_dtypes"}  # the last, on a CPU
    test_needs = needs | {"tests", "pytest", "expecttest", "hypothesis", "torchao", "npu_double"}
    for folder, allowed in ((package, needs), (tests, test_needs)):
        for path in folder.rglob("*.py"):
            for module, name in imported_names(path):
                assert module.split(".")[0] in allowed | sys.stdlib_module_names, (path, module)
                if name and module.startswith(("torch_npu._scaled_fp8", "tests")):
                    stem = (tests if module.startswith("tests") else tree) / module.replace(
                        ".", "/"
                    )
                    assert defines(stem, name), (path, module, name)
    assert not (package / "nn").exists() and not (package / "integrations").exists()
    graphs = (tests / "tests/ops/graph_capture_test.py").read_text()
    assert "def test_quantize(" in graphs and "fp8.nn" not in graphs
    undefined_or_unused = run(sys.executable, "-m", "ruff", "check", "--select=F", package, tests)
    assert undefined_or_unused.returncode == 0, undefined_or_unused.stdout


def test_a_second_run_changes_nothing_and_edits_survive(tree):
    assert contribute(tree).returncode == 0
    first = snapshot(tree)
    assert contribute(tree / "torch_npu").stdout == "Nothing to change.\n"
    assert snapshot(tree) == first

    edits = {
        tree / KERNEL: b"# edited\n",
        tree / FEATURES: first[tree / FEATURES].replace(b'!= "0"', b'== "1"'),
        (tree / KERNEL).with_name("added.py"): b"# added\n",
    }
    for path, data in edits.items():
        path.write_bytes(data)
    refused = contribute(tree)
    assert refused.returncode == 1 and KERNEL in refused.stderr and "--force" in refused.stderr
    assert snapshot(tree) == first | edits

    forced = contribute(tree, "--force")
    assert FEATURES in forced.stdout and "added.py" in forced.stdout
    assert snapshot(tree) == first | edits | {tree / KERNEL: first[tree / KERNEL]}


def test_line_ends_modes_and_hard_links_are_kept(tree):
    stock = b"\xef\xbb\xbf" + CHECKOUT[FEATURES].replace("\n", "\r\n").encode()
    (tree / FEATURES).write_bytes(stock)
    (tree / FEATURES).chmod(0o750)
    (tree / "cached").hardlink_to(tree / FEATURES)
    assert contribute(tree).returncode == 0
    edited = (tree / FEATURES).read_bytes()
    assert edited.startswith(stock[:12]) and b"_scaled_fp8" in edited
    assert edited.count(b"\n") == edited.count(b"\r\n")
    assert (tree / FEATURES).stat().st_mode & 0o777 == 0o750
    assert (tree / "cached").read_bytes() == stock


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("torch_npu/__init__.py", None, "has no torch_npu/__init__.py"),
        ("version.txt", None, "has neither a checkout's setup.py and version.txt"),
        ("version.txt", "2.7.1.post9\n", "says torch_npu 2.7, but 2.11 to 2.14 is needed"),
        (FEATURES, None, "optional_features.py is missing"),
        (FEATURES, "", "must have the line 'def _enable_optional_features():'"),
    ],
)
def test_a_wrong_tree_is_refused_untouched(tree, name, text, message):
    (tree / name).unlink()
    if text is not None:
        (tree / name).write_text(text)
    before = snapshot(tree)
    refused = contribute(tree)
    assert refused.returncode == 1 and refused.stderr.startswith("Nothing was written")
    assert message in refused.stderr and snapshot(tree) == before
