"""The ops as the dispatcher sees them: aten overrides, their fakes, and our own ops."""
