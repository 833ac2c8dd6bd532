"""Cloud Storage through gcsfs, which is imported when a gs:// URL is first used."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from traceback import walk_tb
from typing import Any

from fsspec import AbstractFileSystem

CONTENT_TYPE = "content_type"  # gcsfs's name for the argument


class _Connection:
    def __init__(self, root: str, options: Callable[[], dict[str, Any]]) -> None:
        self.root, self._options = root, options

    @cached_property
    def filesystem(self) -> AbstractFileSystem:
        # Not the package's default class, which asks a gRPC service about each bucket.
        from gcsfs.core import GCSFileSystem

        # Workloads write here too, so a cached listing would be wrong.
        settings = {"use_listings_cache": False, "skip_instance_cache": True, "requests_timeout": 120}
        return GCSFileSystem(**settings, **self._options())


_DEFAULT = _Connection("", dict)
_connections: dict[str, _Connection] = {}  # by a site's output, the latest last
_current: ContextVar[_Connection] = ContextVar("seatrial_gcs", default=_DEFAULT)


def configure(root: str, options: Callable[[], dict[str, Any]]) -> None:
    """Set gcsfs's `token` and `endpoint_url` for a site's output, and for what else this context reads."""
    _connections.pop(root, None)
    _connections[root] = connection = _Connection(root, options)
    _current.set(connection)


def filesystem(url: str) -> AbstractFileSystem:
    """Return the connection of the site whose output holds a URL, or else of the current or the latest site."""
    known = [each for each in (_current.get(), *reversed([*_connections.values()])) if each is not _DEFAULT]
    owners = [each for each in known if url.startswith((each.root, glob.escape(each.root)))]
    return max(owners, key=lambda each: len(each.root), default=known[0] if known else _DEFAULT).filesystem


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Turn gcsfs's exceptions into OSError. It raises a plain ValueError for some refusals."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
        if any(module.startswith("gcsfs.") for module in modules):
            raise OSError(f"Cloud Storage: {error}") from error
        raise


def size(url: str) -> int:
    """Return an object's size. gcsfs's `info` would pay for a listing too."""
    bucket, key, _ = filesystem(url).split_path(url)
    return int(filesystem(url).call("GET", "b/{}/o/{}", bucket, key, json_out=True)["size"])


def objects(
    connection: AbstractFileSystem, bucket: str, prefix: str, first: str
) -> Iterator[tuple[str, int, datetime]]:
    """Yield the key, size and time of each object under a prefix, from `prefix + first` on."""
    query = {"prefix": prefix, "fields": "items(name,size,updated),nextPageToken"}
    query |= {"startOffset": prefix + first} if first else {}
    with suppress(FileNotFoundError):
        while True:
            page = connection.call("GET", "b/{}/o", bucket, json_out=True, **query)
            for each in page.get("items", []):
                yield each["name"], int(each["size"]), datetime.fromisoformat(each["updated"])
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]


def remove_folder(url: str) -> None:
    filesystem(url).rm(url, recursive=True)
