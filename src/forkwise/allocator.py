"""Process-wide settings that make training on a CPU faster. Only the command allows them: a library must not."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_allowed = False


def allow_tuning() -> None:
    """Declares that this process is forkwise's own. Call it before torch is imported."""
    global _allowed
    _allowed = True
    # oneDNN caches a kernel for each shape. Micro-batches seldom repeat one, and would fill half a GB with them.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def keep_freed_memory() -> None:
    """Has glibc reuse freed memory, where it would give each large tensor fresh pages and fault them all in."""
    if _allowed and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def return_freed_memory() -> None:
    """Gives the heap's free pages back to the system, which `keep_freed_memory` has stopped glibc from doing."""
    if _allowed and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
