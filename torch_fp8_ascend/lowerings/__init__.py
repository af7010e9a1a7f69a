"""torch.compile support. Every private Inductor import lives here."""
