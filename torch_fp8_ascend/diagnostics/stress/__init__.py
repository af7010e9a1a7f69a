"""The checks of `stress`, which hold the ops to float64, and the running of their parts."""
