"""A GPU poses as an NPU, with Ascend's loops, parts and switches, and its tiles where they fit."""

import dataclasses

from torch_fp8_ascend.backends.ascend.forms import UbSumTile
from torch_fp8_ascend.backends.ascend.target import Ascend, ascend_910b, ascend_950
from torch_fp8_ascend.kernels.config import GemmConfig

CHIPS = {"950": ascend_950(4), "910B": ascend_910b(4)}
SHARED_BYTES = 200 * 1024  # of 227 KiB; changing a layout takes the rest


class OnHopper(Ascend):
    """Only two things differ: enough warps to hold a tile, and a K that fits shared memory."""

    def refine(self, config, request, tile_count):
        config, tile = super().refine(config, request, tile_count), config.tile
        # Hopper upcasts the operands of `dot_scaled`, and keeps both copies.
        width = 2 if tile.unpacks else 3 if isinstance(tile, UbSumTile) else 1
        while tile.num_stages * (tile.m + tile.n) * tile.k * width > SHARED_BYTES:
            tile = dataclasses.replace(tile, k=tile.k // 2)
        return dataclasses.replace(config, tile=tile)

    def options(self, config):
        is_large = isinstance(config, GemmConfig) and config.tile.area >= 128 * 128
        return {"num_stages": 2, "num_warps": 8 if is_large else 4}

    def template_options(self, config, k):
        return self.options(config)


def on_hopper(chip):
    return OnHopper(**vars(CHIPS[chip]) | {"vendor": None, "self_check": False})
