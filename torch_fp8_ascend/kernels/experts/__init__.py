"""The kernels of a mixture of experts: dispatch, two GEMMs, and combine."""
