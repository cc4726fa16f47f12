"""Importing this fills the table."""

from gradkiln.pytorch.operators import (  # noqa: F401
    convolution,
    creation,
    elementwise,
    indexing,
    layers,
    losses,
    optimizers,
    products,
    reductions,
    sampling,
    views,
)
