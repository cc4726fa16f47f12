"""Data sets."""

from gradkiln.training.mnist import MNIST, Digits, mnist, mnist_sample, read_idx

__all__ = ["MNIST", "Digits", "mnist", "mnist_sample", "read_idx"]
