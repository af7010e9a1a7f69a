"""Triton source and thin launchers. Nothing here knows the dispatcher or picks a chip."""
