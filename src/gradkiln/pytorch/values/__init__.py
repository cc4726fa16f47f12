"""The values that pass between Python and PyTorch's tensors without any ATen operation."""
