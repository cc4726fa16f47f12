"""Functions of PyTorch's that a trace runs in another way, with the same meaning."""
