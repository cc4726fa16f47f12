"""Optimisers and learning-rate schedules, with PyTorch's names, defaults and state dicts."""

from typing import TYPE_CHECKING

from gradkiln.functions.methods.advice import missing_in
from gradkiln.optim import lr_scheduler
from gradkiln.optim.algorithms import SGD, Adadelta, Adagrad, Adam, AdamW, RAdam, RMSprop
from gradkiln.optim.optimizer import Optimizer
from gradkiln.optim.rows import SparseAdam

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RAdam", "RMSprop", "SparseAdam", "lr_scheduler"]


if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
