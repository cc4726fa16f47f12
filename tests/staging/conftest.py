import pytest

from gradkiln.backends import selection
from gradkiln.backends.c import toolchain


@pytest.fixture
def on_numpy(monkeypatch):
    """Compiled functions run on NumPy. What they do with state is the same, and no compiler is waited for."""
    monkeypatch.setattr(toolchain, "find_toolchain", lambda: None)
    monkeypatch.setattr(selection, "_warn_once", lambda: None)
