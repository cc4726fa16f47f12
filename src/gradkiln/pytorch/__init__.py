"""Running PyTorch code under `jit`. `docs/architecture.md` has the design."""

import re
import sys

OLDEST = (2, 13)
"""An older PyTorch lacks hooks that the bridge needs. Its tensors arrive in a compiled function as ours."""


def is_supported() -> bool:
    return tuple(map(int, re.findall(r"\d+", sys.modules["torch"].__version__)[:2])) >= OLDEST
