"""Files in output folders, by local path or URL. These calls block: make them in a thread."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, cast
from uuid import uuid4

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class File:
    url: str
    size: int
    modified: datetime


def home() -> Path:
    """Where this machine keeps the embedded site and the state of local workloads."""
    return Path(os.environ.get("SEATRIAL_HOME") or ".seatrial").expanduser().absolute()


def is_url(path: str) -> bool:
    return "://" in path


def _locate(url: str) -> tuple[AbstractFileSystem, str]:
    return cast("tuple[AbstractFileSystem, str]", url_to_fs(url))


def open_file(url: str) -> BinaryIO:
    filesystem, path = _locate(url)
    return cast("BinaryIO", filesystem.open(path, "rb"))


def chunks(url: str) -> Iterator[bytes]:
    with open_file(url) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def read(url: str) -> bytes | None:
    """None if there is no such file."""
    filesystem, path = _locate(url)
    try:
        return cast("bytes", filesystem.cat_file(path))
    except FileNotFoundError:
        return None


def size(url: str) -> int:
    """0 if there is no such file."""
    filesystem, path = _locate(url)
    try:
        return int(filesystem.size(path))
    except FileNotFoundError:
        return 0


def tail(url: str, lines: int, max_bytes: int = 16_384) -> list[str]:
    if not (length := size(url)):
        return []
    filesystem, path = _locate(url)
    data: bytes = filesystem.cat_file(path, start=max(0, length - max_bytes), end=length)
    return data.decode(errors="replace").rstrip().splitlines()[-lines:]


def write(url: str, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path = Path(url)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.tmp")
    draft.write_bytes(data)
    draft.replace(path)


def append(url: str, data: bytes) -> None:
    path = Path(url)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)


def find(pattern: str) -> list[File]:
    """The files that match a glob, and all files inside the folders that match it, in name order."""
    filesystem, path = _locate(pattern)
    found: dict[str, dict[str, Any]] = {}
    for name, info in filesystem.glob(path, detail=True).items():
        found |= filesystem.find(name, detail=True) if info["type"] == "directory" else {name: info}
    return [
        File(name, info["size"], datetime.fromtimestamp(info["mtime"], UTC))
        for name, info in sorted(found.items())
    ]
