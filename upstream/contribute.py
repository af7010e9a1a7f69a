"""Write this package's kernels, ops, lowerings and tests into a torch_npu tree."""

import argparse
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import contents
from contents import LAST_CHANGE, NAME, Insertion

_SUPPORTED = range(11, 15)  # minor versions of torch 2


class Refusal(Exception):
    """Raised before anything is written."""


@dataclass(frozen=True)
class Tree:
    root: Path  # holds the folder torch_npu
    is_checkout: bool

    @property
    def package(self) -> Path:
        return self.root / "torch_npu" / NAME

    @property
    def tests(self) -> Path:
        """An installed copy shares its root with other packages, so its tests go inside it."""
        return self.root / ("test" if self.is_checkout else "torch_npu/test") / NAME


def find_tree(given: Path) -> Tree:
    given = given.resolve()
    roots = [given, given.parent] if given.name == "torch_npu" else [given]
    root = next((x for x in roots if (x / "torch_npu" / "__init__.py").is_file()), None)
    if root is None:
        raise Refusal(
            f"{given} has no torch_npu/__init__.py: "
            "give a checkout of torch_npu, or the folder of an installed copy"
        )
    tree = Tree(root, all((root / name).is_file() for name in ("setup.py", "version.txt")))
    listing = root / ("version.txt" if tree.is_checkout else "torch_npu/version.py")
    if not listing.is_file():
        raise Refusal(f"{root} has neither a checkout's setup.py and version.txt, nor {listing}")
    # A checkout may build several versions, one to a line.
    versions = re.findall(r"(?m)^(?:__version__ = .)?(\d+)\.(\d+)", listing.read_text("utf-8-sig"))
    if not any(major == "2" and int(minor) in _SUPPORTED for major, minor in versions):
        raise Refusal(
            f"{listing} says torch_npu {', '.join(map('.'.join, versions)) or 'of no version'}, "
            f"but 2.{_SUPPORTED[0]} to 2.{_SUPPORTED[-1]} is needed"
        )
    return tree


def new_files(tree: Tree, through: int) -> dict[Path, str]:
    files = {
        tree.package / path: text
        for path, text in contents.package_files().items()
        if contents.change_of(path) <= through
    }
    if through == LAST_CHANGE:
        files |= {tree.tests / path: text for path, text in contents.test_files().items()}
    return files


def inserted(tree: Tree, insertion: Insertion) -> dict[Path, bytes]:
    """The file with our lines in it and all else as it was, or nothing if it has them."""
    path = tree.root / insertion.path
    if not path.is_file():
        raise Refusal(f"{path} is missing, so this torch_npu is laid out in a way unknown to us")
    old = path.read_bytes()
    newline = "\r\n" if b"\r\n" in old else "\n"
    before, anchor, after = (text.replace("\n", newline).encode() for text in insertion[1:])
    if NAME.encode() in old:
        if before not in old or after not in old:
            print(f"Kept {path}, where our lines have been edited.")
        return {}
    if old.count(anchor) != 1:
        raise Refusal(f"{path} must have the line {insertion.anchor.strip()!r} exactly once")
    return {path: old.replace(anchor, before + anchor + after)}


def plan(tree: Tree, through: int, force: bool) -> dict[Path, bytes]:
    """What to write, in order. The registration is last, so a run cut short breaks no import."""
    edits = inserted(tree, contents.REGISTRATION)
    writes = {
        path: text.encode()
        for path, text in sorted(new_files(tree, through).items())
        if not path.exists() or path.read_bytes().replace(b"\r\n", b"\n") != text.encode()
    }
    if not force and (differing := [f"\n  {path}" for path in writes if path.exists()]):
        raise Refusal(
            "these files were edited, or came from another version of the package. "
            f"--force overwrites them:{''.join(differing)}"
        )
    return writes | edits if through == LAST_CHANGE else writes


def write(path: Path, data: bytes) -> None:
    """Never in place: an installer may have linked the file to its cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(data)
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)


def contribute(tree: Tree, through: int, force: bool) -> None:
    writes = plan(tree, through, force)
    for path, data in writes.items():
        write(path, data)
    print(f"Wrote {len(writes)} files in {tree.root}." if writes else "Nothing to change.")
    present = {path for folder in (tree.package, tree.tests) for path in folder.rglob("*.py")}
    for path in sorted(present - new_files(tree, LAST_CHANGE).keys()):
        print(f"Kept {path}, which is no part of this version.")
    if (tree.root / ".git").exists():
        ours = list(new_files(tree, through))
        subprocess.run(["git", "add", "--intent-to-add", *ours], cwd=tree.root, check=True)
        print("`git diff` shows the change: new files are marked as to be added.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a checkout of torch_npu, or an installed copy")
    parser.add_argument(
        "--through",
        type=int,
        choices=range(1, LAST_CHANGE + 1),
        default=LAST_CHANGE,
        help="the last change to write: 1 kernels, 2 v2, 3 registration and tests (default)",
    )
    parser.add_argument("--force", action="store_true", help="overwrite our files that differ")
    options = parser.parse_args()
    try:
        contribute(find_tree(options.tree), options.through, options.force)
    except Refusal as refusal:
        sys.exit(f"Nothing was written: {refusal}")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Stopped, and safe to run again: {error}")


if __name__ == "__main__":
    main()
