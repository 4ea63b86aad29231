"""The runtime of a process that uses torch: setup, device selection, error messages and probes.

Importing this module does not import torch, so that the supervisor's heartbeat starts first.
"""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ridgeline.common.atomic_io import DISK_FULL_ERRNOS
from ridgeline.common.snapshot_importer import explain_import_error
from ridgeline.errors import InputError, RidgelineError

if TYPE_CHECKING:
    import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OUT_OF_MEMORY_PHRASES = ("out of memory", "allocate memory", "bad_alloc")


@contextlib.contextmanager
def suspend_gc_for_imports() -> Iterator[None]:
    """Keep the garbage collector from rescanning the objects that importing torch creates."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def configure_torch_process() -> None:
    import torch

    # Adam's moments decay into denormal numbers, on which a CPU is many times slower.
    torch.set_flush_denormal(True)
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # Keep freed tensors' memory, or every update pays to have its pages mapped again.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def select_device(name: str) -> "torch.device":
    """The device called `name`. A missing GPU is an error, never a reason to use the CPU."""
    import torch

    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise InputError(
                f"torch {torch.__version__} sees no GPU {name}. "
                "See `ridgeline doctor`, or use --set device=cpu."
            )
        torch.cuda.set_device(device.index or 0)
    return device


def describe_error(error: BaseException) -> str:
    """A short message with the cause of `error` and its fix."""
    if isinstance(error, RidgelineError):
        return str(error)
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return "The disk is full. Free some space, then resume the run."
    text = str(error).partition("\n")[0]
    if isinstance(error, MemoryError) or any(phrase in text for phrase in _OUT_OF_MEMORY_PHRASES):
        return "Out of memory. Free some, or use a smaller batch or model."
    if isinstance(error.__context__, OSError):  # torch.save hides it behind an error of its own
        return describe_error(error.__context__)
    if explanation := explain_import_error(error):
        return f"{text}.{explanation}"
    return f"{type(error).__name__}: {text} (the log has the traceback)"


def probe_torch() -> Iterator[dict[str, Any]]:
    import torch

    torch.ones(8, 8).matmul(torch.ones(8, 8))
    # Counting devices creates no CUDA context, which would take memory on a shared GPU.
    yield {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "gpus": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "architectures": torch.cuda.get_arch_list(),
    }


def probe_roms() -> Iterator[int]:
    from ridgeline.common.atari_roms import compute_rom_hash
    from ridgeline.settings.environments import ATARI_GAMES

    yield len({compute_rom_hash(game) for game in ATARI_GAMES})


def probe_malmo_server(address: str) -> Iterator[None]:
    from ridgeline.envs.path.malmo.client import check_malmo_server

    check_malmo_server(address)
    yield None
