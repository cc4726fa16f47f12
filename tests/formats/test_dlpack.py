"""DLPack on the CPU, with producers other than NumPy."""

import numpy as np
import pytest

import gradkiln as gk


class Remote:
    """An array on a device of its own, which can be copied to the CPU."""

    def __init__(self, device):
        self.device = device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device != (1, 0) and self.device != (1, 0):
            raise RuntimeError("the consumer got memory that it cannot read")
        if copy is False:
            raise BufferError("this needs a copy")
        return np.arange(3.0).__dlpack__(max_version=max_version)


@pytest.mark.parametrize("device", [(2, 0), (2, 1), (10, 0), (14, 0)])
def test_an_array_on_any_device_can_be_copied_to_the_cpu(device):
    assert gk.from_dlpack(Remote(device), device="cpu").tolist() == [0, 1, 2]


def test_an_unknown_device_is_refused():
    with pytest.raises(BufferError, match="pass device='cpu'"):
        gk.from_dlpack(Remote((2, 1)))
    with pytest.raises(BufferError, match="cannot export"):
        gk.ones(2).__dlpack__(dl_device=(2, 0))


def test_a_producer_that_must_copy_is_told_not_to():
    with pytest.raises(BufferError, match="this needs a copy"):
        gk.from_dlpack(Remote((1, 0)), copy=False)


def test_a_producer_without_the_newer_keywords_is_shared():
    array = np.zeros(2)

    class Older(Remote):
        def __dlpack__(self, stream=None):
            return array.__dlpack__()

    x = gk.from_dlpack(Older((1, 0)), copy=False)
    array[0] = 1
    assert x.tolist() == [1, 0]


def test_pytorch_shares_only_when_told():
    torch = pytest.importorskip("torch")
    theirs = torch.zeros(2)
    shared, copied = gk.from_dlpack(theirs, copy=False), gk.from_dlpack(theirs, device="cpu")
    theirs[0] = 1
    shared[1] = 2
    assert (shared.tolist(), theirs.tolist(), copied.tolist()) == ([1, 2], [1, 2], [0, 0])
