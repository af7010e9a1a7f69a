"""The command line: `python -m torch_fp8_ascend`, or `torch-fp8-ascend`."""

import argparse
import sys
from collections.abc import Sequence

from torch_fp8_ascend.cli import demo, doctor, stress, tune
from torch_fp8_ascend.diagnostics.devices import CommandError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch-fp8-ascend", description="FP8 on Ascend NPUs.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in {"demo": demo, "doctor": doctor, "stress": stress, "tune": tune}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument(
            "--device", choices=("npu", "cuda", "cpu"), help="default: the first of these present"
        )
        command.set_defaults(run=module.run)
    doctor.add_arguments(commands.choices["doctor"])
    stress.add_arguments(commands.choices["stress"])
    tune.add_arguments(commands.choices["tune"])
    options = vars(parser.parse_args(argv))
    try:
        return options.pop("run")(options.pop("device"), **options)
    except CommandError as error:
        print(error, file=sys.stderr)
        return 1
