"""Importing this fills the table."""

from gradkiln.pytorch.operators import (  # noqa: F401
    activations,
    complexes,
    convolution,
    creation,
    distances,
    elementwise,
    indexing,
    layers,
    linalg,
    losses,
    optimizers,
    ordering,
    reductions,
    sampling,
    scattering,
    spatial,
    special,
    structured_losses,
    views,
)
