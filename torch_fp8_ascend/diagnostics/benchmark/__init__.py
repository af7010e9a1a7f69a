"""The short benchmark of `report`: its calls, their times, and what those say of the chip."""
