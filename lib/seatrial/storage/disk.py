"""Recognise a full disk, and say which one it is."""

import errno
import os
import shutil
from pathlib import Path

FULL = (errno.ENOSPC, errno.EDQUOT)
NEARLY_FULL_BYTES = 1 << 20  # a write that fails may give back what it had taken


class DiskFull(OSError):
    def __init__(self, path: str | Path) -> None:
        super().__init__(disk_full(path))


def disk_full(path: str | Path) -> str:
    """Return the message for a write to this path that found no room."""
    return f"the disk is full at {_mount_point(path)}, which holds {path}; free some space there"


def is_disk_full(path: str | Path) -> bool:
    return shutil.disk_usage(_mount_point(path)).free < NEARLY_FULL_BYTES


def _mount_point(path: str | Path) -> Path:
    real = Path(path).resolve()
    return next(folder for folder in (real, *real.parents) if os.path.ismount(folder))
