"""The graph pass that joins amax, scale and cast to the GEMMs that they feed."""
