"""Cloud Storage through gcsfs, which is imported when a gs:// URL is first used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from uuid import uuid4

from fsspec import AbstractFileSystem

_options: Callable[[], dict[str, Any]] = dict


def configure(options: Callable[[], dict[str, Any]]) -> None:
    """How this process connects: gcsfs's `token` and `endpoint_url`, asked for when first needed."""
    global _options
    _options = options
    filesystem.cache_clear()


@cache
def filesystem() -> AbstractFileSystem:
    # Not the package's default class, which asks a gRPC service about each bucket.
    from gcsfs.core import GCSFileSystem

    # Workloads write here too, so a cached listing would be wrong.
    return GCSFileSystem(
        use_listings_cache=False, skip_instance_cache=True, requests_timeout=120, **_options()
    )


@contextmanager
def as_os_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        theirs = type(error).__module__.startswith(("gcsfs", "aiohttp", "google.auth", "requests"))
        if theirs and not isinstance(error, OSError):
            raise OSError(f"Cloud Storage: {error}") from error
        raise


def append(url: str, data: bytes) -> None:
    """An object cannot grow, so it is composed of itself and a new part."""
    bucket, _, key = url.removeprefix("gs://").partition("/")
    gcs = filesystem()
    try:
        generation = gcs.info(url)["generation"]
    except FileNotFoundError:
        gcs.pipe_file(url, data, content_type="text/plain; charset=utf-8")
        return
    part = f"{key}.{uuid4().hex}.part"
    gcs.pipe_file(f"{bucket}/{part}", data)
    body = {
        "sourceObjects": [{"name": key}, {"name": part}],
        "destination": {"contentType": "text/plain; charset=utf-8"},
    }
    try:
        # The generation keeps a repeated request from adding the part twice.
        gcs.call("POST", "b/{}/o/{}/compose", bucket, key, json=body, ifGenerationMatch=generation)
    finally:
        with suppress(OSError):
            gcs.rm_file(f"{bucket}/{part}")
