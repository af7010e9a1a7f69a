"""Selects a path for an eager call and runs it, with self-checks, tuning and caches."""
