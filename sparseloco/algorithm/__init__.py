"""SparseLoCo's outer step over named tensors. Needs only torch, numpy and numba."""
