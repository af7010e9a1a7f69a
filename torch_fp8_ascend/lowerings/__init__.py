"""torch.compile support: templates, lowerings and the fusion pass."""
