"""The command line: `python -m torch_fp8_ascend`, or `torch-fp8-ascend`."""

import argparse
from collections.abc import Sequence

from torch_fp8_ascend.cli import demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch-fp8-ascend", description="FP8 on Ascend NPUs.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    command = commands.add_parser("demo", help=demo.__doc__, description=demo.__doc__)
    command.add_argument(
        "--device", choices=("npu", "cuda", "cpu"), help="default: the first of these present"
    )
    command.set_defaults(run=lambda options: demo.run(options.device))
    options = parser.parse_args(argv)
    return options.run(options)
