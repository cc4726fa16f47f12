import pytest

import gradkiln as gk


@pytest.fixture(params=["eager", "compiled"])
def staged(request):
    """Wraps a function, so that one test runs it as it is and under `jit`."""
    return gk.jit if request.param == "compiled" else lambda function: function
