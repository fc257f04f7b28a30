"""Making objects by the hundred thousand."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

_MANY = 50_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextlib.contextmanager
def in_bulk() -> Iterator[None]:
    """For work that makes no garbage to speak of. The collector would walk all that it makes again and again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY and not gc.get_freeze_count():
            gc.freeze()  # The two calls put all objects in the oldest generation, without a walk.
            gc.unfreeze()
        gc.enable()


@contextlib.contextmanager
def large_blocks_returned(tasks: int) -> Iterator[None]:
    """Having freed one large block, glibc keeps the next ones of that size. That is 20 MB for 100,000 tasks."""
    if tasks < _MANY or platform.libc_ver()[0] != "glibc":
        yield
        return
    _keep_blocks_below(3 << 19)
    try:
        yield
    finally:
        _keep_blocks_below(32 << 20)  # As far as it goes by itself.


def _keep_blocks_below(size: int) -> None:
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, size)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2 * size)
