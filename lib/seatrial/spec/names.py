"""Make names that are safe everywhere, pick tests by id or glob, and take an image's name apart."""

import hashlib
import re
from collections.abc import Collection
from fnmatch import fnmatchcase


def fingerprint(*parts: object, length: int = 10) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:length]


def slug(text: str, length: int) -> str:
    """Return a DNS-1035 label that resembles the text. Different texts may give the same one."""
    label = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return (label if label[:1].isalpha() else f"t-{label}")[:length].rstrip("-")


def distinct_slug(text: str, length: int = 63) -> str:
    """Return a DNS-1035 label: the text itself if it is one, and different for different texts."""
    return text if slug(text, length) == text else f"{slug(text, length - 11)}-{fingerprint(text)}"


def workload_name(run_id: str, test_id: str, attempt: int) -> str:
    """Return a name of at most 39 characters, which leaves room for the pod names of any JobSet."""
    return f"{slug(test_id, 24)}-{fingerprint(run_id, test_id)}-{attempt}"


def image_digest(image: str | None) -> str:
    """Return an image's digest, or its name if that is not known: a new tag on the same digest is no change."""
    return (image or "").rpartition("@")[2]


def file_name(text: str) -> str:
    return distinct_slug(text, 100)


def split_globs(typed: str | list[str] | None, ids: Collection[str]) -> list[str]:
    """Return the patterns in these texts. One that picks no id as a whole is split at commas and line ends."""
    globs: list[str] = []
    for text in filter(str.strip, [typed] if isinstance(typed, str) else typed or []):
        parts = [part.strip() for part in re.split(r"[,\n]", text) if part.strip()]
        globs += parts if parts and not pick(text, ids) else [text]  # with none, every test would run
    return globs


def pick(pattern: str, ids: Collection[str]) -> list[str]:
    """Return the ids that a pattern picks. An exact id picks only itself, and anything else is a glob."""
    return [pattern] if pattern in ids else [id for id in ids if fnmatchcase(id, pattern)]


def repository(image: str) -> str:
    """Return an image's name without its tag or digest."""
    folder, slash, name = image.partition("@")[0].rpartition("/")
    return f"{folder}{slash}{name.partition(':')[0]}"
