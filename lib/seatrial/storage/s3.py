"""S3 and its like through s3fs, which is imported when an s3:// URL is first used. It goes by the AWS_* variables."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from traceback import walk_tb
from typing import Any

from fsspec import AbstractFileSystem

CONTENT_TYPE = "ContentType"  # s3fs's name for the argument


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


def objects(
    connection: AbstractFileSystem, bucket: str, prefix: str, first: str
) -> Iterator[tuple[str, int, datetime]]:
    """Yield the key, size and time of each object under a prefix, from `prefix + first` on."""
    query = {"StartAfter": prefix + first[:-1]} if first else {}
    while True:
        page = connection.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **query)
        for each in page.get("Contents", []):
            if each["Key"] >= prefix + first:
                yield each["Key"], each["Size"], each["LastModified"]
        if not page.get("IsTruncated"):
            return
        query = {"ContinuationToken": page["NextContinuationToken"]}


def remove_folder(url: str) -> None:
    """Delete its objects one by one, since s3fs takes some refusals of a batch for a success."""
    bucket, _, key = f"{url.rstrip('/')}/".removeprefix("s3://").partition("/")
    urls = [f"s3://{bucket}/{name}" for name, _, _ in objects(filesystem(url), bucket, key, "")]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda each: _call("delete_object", each), urls))


def _call(method: str, url: str) -> Any:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return filesystem(url).call_s3(method, Bucket=bucket, Key=key)
