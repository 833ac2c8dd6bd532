"""S3 and its like through s3fs, which is imported when an s3:// URL is first used. It goes by the AWS_* variables.

Nothing here lists or removes a folder through fsspec, which takes some refusals for an empty folder or a success.
"""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import PurePosixPath
from traceback import walk_tb
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import glob_translate


def filesystem(url: str) -> AbstractFileSystem:
    return _connection(frozenset(each for each in os.environ.items() if each[0].startswith("AWS_")))


@cache
def _connection(variables: frozenset[tuple[str, str]]) -> AbstractFileSystem:
    try:
        from s3fs import S3FileSystem
    except ImportError:
        raise OSError("s3:// needs the package s3fs, which `pip install 'seatrial[s3]'` adds") from None
    connection = S3FileSystem(
        use_listings_cache=False,  # workloads and other runs write here too
        skip_instance_cache=True,
        max_concurrency=1,  # or a file would be read in pieces, which may be of two versions
        client_kwargs={"region_name": dict(variables).get("AWS_REGION") or None},
        config_kwargs={"max_pool_connections": 64, "retries": {"mode": "standard"}, "read_timeout": 60},
    )
    connection.retries = 1  # each is three of botocore's
    return connection


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Turn the exceptions of s3fs and botocore into OSError. A bucket that is missing is no missing file."""
    try:
        yield
    except OSError as error:
        code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
        if code == "NoSuchBucket":
            raise OSError("S3: the bucket does not exist") from error
        if code == "PreconditionFailed":
            raise FileExistsError("S3: another writer was there first") from error
        raise
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
        if any(module.startswith("s3fs.") for module in modules):
            is_anonymous = type(error).__name__ == "NoCredentialsError"
            hint = " (set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE)" * is_anonymous
            raise OSError(f"S3: {error}{hint}") from error
        raise


def size(url: str) -> int:
    return int(_call("head_object", url)["ContentLength"])


def sizes(prefix: str, first: str = "") -> dict[str, int]:
    """Return the size of every object whose URL starts with a prefix, from `prefix + first` on."""
    after = {"StartAfter": _split(prefix)[1] + first[:-1]} if first else {}
    return {
        f"s3://{name}": each["size"] for name, each in _list(prefix, **after) if name >= prefix[5:] + first
    }


def find(pattern: str) -> dict[str, dict[str, Any]]:
    """Return the objects that match a glob or lie in a folder that matches it, by BUCKET/KEY."""
    start = re.match(r"(\[[*?[]\]|[^*?[])*", pattern := pattern.rstrip("/"))
    assert start
    if start[0] != pattern and start[0].count("/") < 3:
        raise OSError(f"{pattern} has a wildcard in its bucket's name")
    matches = re.compile(glob_translate(pattern.removeprefix("s3://"))).match
    listed = _list(re.sub(r"\[(.)\]", r"\1", start[0]))
    return {
        name: each
        for name, each in listed
        if matches(name) or any(matches(str(folder)) for folder in PurePosixPath(name).parents)
    }


def remove_folder(url: str) -> None:
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda each: _call("delete_object", each), sizes(f"{url.rstrip('/')}/")))


def _list(prefix: str, **query: str) -> Iterator[tuple[str, dict[str, Any]]]:
    bucket, key = _split(prefix)
    while True:
        with as_os_errors():
            page = filesystem(prefix).call_s3("list_objects_v2", Bucket=bucket, Prefix=key, **query)
        for each in page.get("Contents", []):
            yield f"{bucket}/{each['Key']}", {"size": each["Size"], "mtime": each["LastModified"]}
        if not page.get("IsTruncated"):
            return
        query = {"ContinuationToken": page["NextContinuationToken"]}


def _call(method: str, url: str) -> Any:
    bucket, key = _split(url)
    return filesystem(url).call_s3(method, Bucket=bucket, Key=key)


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key
