"""`spmd.backend`: chooses what blocks are made of."""

from contextlib import AbstractContextManager
from importlib.util import find_spec

from spmd.mesh.errors import SpmdError, suggest

from .backends import NUMPY, using

BACKENDS = ("numpy", "torch")


def backend(name: str, device: object = "cpu") -> AbstractContextManager[None]:
    """Inside the `with` block, this thread's DistTensors have blocks of "numpy" or of "torch".

    device: for torch, "cpu", "cuda:1", or "cuda" for the GPU that the launcher gives to this process.
    A DistTensor that another backend made is converted where it is used.
    """
    if not isinstance(name, str) or name not in BACKENDS:
        raise SpmdError(f"there is no backend {name!r:.40}. {suggest(name, BACKENDS)}")
    if name == "numpy":
        if str(device) != "cpu":
            raise SpmdError(
                f"numpy runs on the CPU only; for the device {device!s:.40}, use the backend torch"
            )
        return using(NUMPY)
    if find_spec("torch") is None:
        raise SpmdError("the backend torch needs PyTorch; run `pip install 'spmd-sim[torch]'`")
    from .torch.blocks import running_on
    from .torch.devices import chosen_device

    return running_on(chosen_device(device))
