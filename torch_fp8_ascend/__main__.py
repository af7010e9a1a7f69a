import sys

from torch_fp8_ascend.cli import main

sys.exit(main())
