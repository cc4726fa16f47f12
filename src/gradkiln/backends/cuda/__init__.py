"""The CUDA back end. `plan`, `kernels` and `products` write the source; only `executable` and `eager` need a GPU."""
