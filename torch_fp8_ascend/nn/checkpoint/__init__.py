"""Loads FP8 checkpoints, as their publishers wrote them."""
