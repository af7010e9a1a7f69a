"""The work behind the commands `demo`, `doctor`, `report`, `stress` and `tune`."""
