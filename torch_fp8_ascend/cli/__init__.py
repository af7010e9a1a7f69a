"""The command line: `python -m torch_fp8_ascend`, or `torch-fp8-ascend`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from torch_fp8_ascend.diagnostics.devices import CommandError


def main(argv: Sequence[str] | None = None) -> int:
    """Each module here that has a `run` is a command."""
    parser = argparse.ArgumentParser(prog="torch-fp8-ascend", description="FP8 on Ascend NPUs.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{name}")
        if not hasattr(module, "run"):
            continue
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument(
            "--device", choices=("npu", "cuda", "cpu"), help="default: the first of these present"
        )
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    options = vars(parser.parse_args(argv))
    try:
        return options.pop("run")(options.pop("device"), **options)
    except CommandError as error:
        print(error, file=sys.stderr)
        return 1
