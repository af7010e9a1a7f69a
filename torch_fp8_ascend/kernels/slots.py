"""The places in a kernel where `assemble` puts a part, and what a part there must do.

A is (M, K) and B is (N, K). Those of a kind have one signature: see the file that is named.
"""

from typing import Any

# gemm/mainloops.py: gives one fp32 accumulator.
MAIN_LOOP: Any = None
# gemm/epilogues.py: takes the scaled accumulators, and writes the outputs.
EPILOGUE: Any = None
# experts/epilogues.py: the steps of a gated epilogue. STORE is an epilogue itself.
ROUND: Any = None
ACTIVATION: Any = None
STORE: Any = None
# gemm/operands.py: load a block of an operand, and find a group's matrix in it.
LOAD_A: Any = None
LOAD_B: Any = None
SEEK_A: Any = None
SEEK_B: Any = None
# gemm/dots.py: adds the product of two blocks to an accumulator. MX_DOT takes their scales too.
DOT: Any = None
MX_DOT: Any = None
# backends/ascend/dots.py: marks a block whose masked rows need no zeros.
PAD_HINT: Any = None
# gemm/scales.py: load the scales that are the same all along K, and those of one block along K.
SCALE_A: Any = None
SCALE_B: Any = None
BLOCK_SCALE_A: Any = None
BLOCK_SCALE_B: Any = None
# gemm/rescaling.py: multiplies one block's product by its scales.
RESCALE: Any = None
# codecs.py: make values of what was loaded. A kernel with one input uses the first.
DECODE_A: Any = None
DECODE_B: Any = None
# quantize/formula.py: divides by a scale, with correct rounding.
DIVIDE: Any = None
# quantize/formula.py: gives an MX block's code and factor.
MX_SCALE: Any = None
# gemm/scales.py: the MX scales of a block of A.
CODES_A: Any = None
# unpacking/passes.py: gives the scales of all the blocks that a pass takes at a time.
SPAN_SCALES: Any = None
# unpacking/passes.py: gives a positive number if any program of the passes raised its flag.
ANY_RAISED: Any = None
