"""How a layer is quantised, and the record of that which is saved with its weights."""

from dataclasses import dataclass

import torch

from torch_fp8_ascend.scaling.errors import ScaledMMError, check_choice

FORMAT_KEY = "fp8_format"
FORMAT_VERSION = 1
# Saved files hold positions in these two, so they may only grow at the end.
RECIPES = ("tensorwise", "rowwise", "1x128", "128x128", "1x32")
ACTIVATIONS = ("dynamic", "static", "weight_only")


@dataclass(frozen=True)
class Scheme:
    recipe: str
    activations: str

    def __post_init__(self) -> None:
        check_choice("recipe", self.recipe, RECIPES)
        check_choice("activations", self.activations, ACTIVATIONS)

    def __str__(self) -> str:
        return f"recipe={self.recipe!r}, activations={self.activations!r}"

    def to_record(self) -> torch.Tensor:
        """A tensor, since safetensors keeps nothing else of a `state_dict`."""
        codes = [FORMAT_VERSION, RECIPES.index(self.recipe), ACTIVATIONS.index(self.activations)]
        return torch.tensor(codes, dtype=torch.int32, device="cpu")

    @classmethod
    def from_record(cls, name: str, record: torch.Tensor) -> "Scheme":
        codes = record.flatten().tolist()
        if codes and codes[0] > FORMAT_VERSION:
            raise ScaledMMError(
                f"{name} says format version {codes[0]}, but this release reads up to "
                f"{FORMAT_VERSION}: upgrade torch_fp8_ascend"
            )
        for recipe in RECIPES:
            for activations in ACTIVATIONS:
                if (scheme := cls(recipe, activations)).to_record().tolist() == codes:
                    return scheme
        raise ScaledMMError(f"{name} holds {codes}, which names no scheme of this release")
