"""Runs the FP8 scaled GEMM's tests. Arguments go to pytest."""

import os
import sys

import pytest

if __name__ == "__main__":
    os.chdir(os.path.dirname(os.path.abspath(__file__)))
    sys.exit(pytest.main(sys.argv[1:]))
