"""Builds the wheel, and installs it in environments that hold only what it asks for."""

import importlib.metadata
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.processes import ROOT, run

PIP = sys.executable, "-m", "pip", "--quiet"
OFFLINE = "--no-deps", "--no-index"


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def build_wheel(folder):
    """From the sdist, so a file that either leaves out is missed."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    source = shutil.copytree(ROOT, folder / "source", ignore=litter)
    script = "from setuptools.build_meta import build_sdist; build_sdist('..')"
    succeed(sys.executable, "-c", script, cwd=source)
    (sdist,) = folder.glob("*.tar.gz")
    succeed(*PIP, "wheel", *OFFLINE, "--no-build-isolation", "--no-cache-dir", sdist, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def needed_by(distribution, extras=(), skip=()):
    """The installed distributions that it requires, directly or not, by name."""
    found, waiting = {}, [(distribution, extras)]
    while waiting:
        parent, extras = waiting.pop()
        for needed in map(Requirement, parent.requires or ()):
            name, marker = canonicalize_name(needed.name), needed.marker
            applies = not marker or any(marker.evaluate({"extra": x}) for x in ("", *extras))
            if applies and name not in (*found, *skip):
                found[name] = importlib.metadata.distribution(name)
                waiting.append((found[name], needed.extras))
    return found


def fresh_environment(folder, wheel, extras=(), skip=()):
    """Gives its `bin`. Dependencies are linked from this environment, which saves minutes."""
    venv.create(folder, symlinks=True)
    succeed(*PIP, "--python", folder / "bin" / "python", "install", *OFFLINE, wheel)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
    (ours,) = importlib.metadata.distributions(path=[str(site)])
    for needed in needed_by(ours, extras, skip).values():
        for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(needed.locate_file(top))
    return folder / "bin"
