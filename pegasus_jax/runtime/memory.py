"""Keeps a CPU job from taking its working memory anew from the system at every step."""

import ctypes
import glob
import mmap
import os
import platform
import threading
from pathlib import Path

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8
# Where glibc's own rules end up, in a process that has freed large arrays.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
TPU_FILES = "/dev/accel*", "/dev/vfio/[0-9]*"
_ACCELERATOR_FILES = (*TPU_FILES, "/dev/nvidiactl", "/dev/kfd")
_SLACK_BYTES, _WATCH_SECONDS = 2**27, 0.05
_tenders: list[tuple[threading.Thread, threading.Event]] = []


def keep_freed_memory() -> None:
    """XLA frees its buffers after each call, glibc unmaps them, and every page faults again.

    Call it before any thread has run. It leaves alone a host with accelerators, whose many
    input threads need an arena each, and a user who has tuned malloc.
    """
    if _tenders:
        return
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc" or any(map(glob.glob, _ACCELERATOR_FILES)):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_ARENA_MAX, 1)  # The other arenas map any block over 64 MiB, whatever the limit.
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)  # Never.
    done = threading.Event()
    tender = threading.Thread(target=_tend_the_heap, args=[done], name="memory", daemon=True)
    _tenders.append((tender, done))
    tender.start()


def give_back() -> None:
    """Ends `keep_freed_memory`."""
    if _tenders:
        (tender, done), libc = _tenders.pop(), ctypes.CDLL(None)
        done.set()
        tender.join()
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


def _tend_the_heap(done: threading.Event) -> None:
    """Before glibc 2.38, a freed aligned block is often just too small for the next of its size.

    Ten steps could then hold ten steps' memory. So what is free is given back at each new peak,
    and what the heap gains is to come in huge pages, which fault in far faster.
    """
    libc, peak = ctypes.CDLL(None), 0
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    start = libc.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE
    while not done.is_set():
        libc.madvise(start, libc.sbrk(0) - start, mmap.MADV_HUGEPAGE)
        if _resident_bytes() > peak + _SLACK_BYTES:
            libc.malloc_trim(0)
            peak = max(peak, _resident_bytes())
        done.wait(_WATCH_SECONDS)


def _resident_bytes() -> int:
    """Without psutil, which a machine that only benchmarks a step may lack."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
