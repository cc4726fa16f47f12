"""Gradient clipping, and helpers for batches of sequences."""

from gradkiln.nn.utils import rnn
from gradkiln.nn.utils.clipping import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_", "rnn"]
