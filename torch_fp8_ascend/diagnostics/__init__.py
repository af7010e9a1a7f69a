"""The work behind the commands `demo`, `doctor`, `stress` and `tune`."""
