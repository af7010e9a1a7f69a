"""Each chip's peak rates. Unless a name says otherwise, they are bytes a cycle for one core.

A key in backticks is from CANN's `platform_config/Ascend950PR_9599.ini` or `Ascend910B4.ini`,
in github.com/hicann/runtime at 681ef76. Those files give no units, so bytes a cycle is assumed.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Chip:
    cores: int  # `cube_core_cnt`; each has a cube and two vector cores
    ghz: float  # `cube_freq`; assumed for the vector cores too
    fastest_bits: int  # the narrowest float that the cube multiplies, whose rate is its peak
    hbm_gb_per_s: float  # assumed, from figures that are quoted for the cards
    l2_bytes: int  # `l2_size`
    l2_read: float  # `l2_read_rate`; assumed to be shared by a cube and its two vector cores
    l2_write: float  # `l2_write_rate`; shared likewise
    ub_to_l2: float  # `ub_to_l2_rate`
    l1_to_l0a: float  # `l1_to_l0_a_rate`
    l1_to_l0b: float  # `l1_to_l0_b_rate`
    l0c_to_ub: float  # `l0_c_to_ub_rate`
    loops_over_grid: bool  # the rig's flags put a loop over the programs into a 950's kernel
    ub_to_l1: float = 128  # `ub_to_l1_rate`
    l0_bytes: int = 65536  # `l0_a_size`, `l0_b_size`
    cube_side: int = 16  # `cube_m_size`, `cube_n_size`
    cube_depth_bytes: int = 32  # `DtypeMKN`: a cycle's K in 8 and 16 bits; assumed for fp32
    l0c_to_both_ubs: float = 256  # assumed: each UB is filled at the 950's full rate
    l1_fill: float = 256  # assumed
    strided_elements: float = 1  # assumed: a cycle moves one element that has no neighbour
    scalar_accesses: float = 1  # assumed
    vector_bytes: float = 256  # `vec_calc_size`, 128 halves; assumed for every library routine
    # Assumed, for the instructions of a 950's vector function:
    vector_issues: float = 2
    vector_accesses: float = 2  # loads and stores together
    vector_stores: float = 1
    slow_vector_issues: float = 4  # what a division, root, logarithm or exponential counts as

    def macs(self, bits):
        """Multiply-adds a cycle."""
        return self.cube_side**2 * self.cube_depth_bytes * 8 // bits

    def microseconds(self, cycles):
        return cycles / self.ghz / 1e3

    def hbm_cycles(self, size):
        return size / self.hbm_gb_per_s * self.ghz


CHIPS = {
    "950": Chip(
        cores=36,
        ghz=1.8,
        fastest_bits=8,
        hbm_gb_per_s=1600,
        l2_bytes=128 * 2**20,
        l2_read=100,
        l2_write=100,
        ub_to_l2=128,
        l1_to_l0a=256,
        l1_to_l0b=256,
        l0c_to_ub=128,
        loops_over_grid=True,
    ),
    "910B": Chip(
        cores=20,
        ghz=1.5,
        fastest_bits=16,
        hbm_gb_per_s=800,
        l2_bytes=96 * 2**20,
        l2_read=110,
        l2_write=86,
        ub_to_l2=64,
        l1_to_l0a=512,
        l1_to_l0b=256,
        l0c_to_ub=256,
        loops_over_grid=False,
    ),
}
# The doubtful rates, at the lowest values that are plausible.
PESSIMISTIC = {"l0c": {"l0c_to_both_ubs": 128}, "l2": {"l2_read": 64, "l2_write": 64}}


def pessimistic(chip, doubts):
    for doubt in doubts:
        chip = replace(chip, **PESSIMISTIC[doubt])
    return chip
