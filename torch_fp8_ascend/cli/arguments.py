"""Types of arguments that the commands share."""

import argparse

_LONGEST_WAIT = 2_000_000  # `poll` counts milliseconds in 32 bits


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) <= _LONGEST_WAIT:
        raise argparse.ArgumentTypeError(
            f"must be above 0 and at most {_LONGEST_WAIT}, but got {text}"
        )
    return value
