"""Keep the values of secrets out of all that we store or show."""

import base64
import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from seatrial.spec.rules import search_options

# Masking anything shorter would garble logs.
MIN_SECRET_LENGTH = 4
MIN_PART_LENGTH = 12  # of a secret that was cut, wrapped or taken apart
MASK = b"***"
ELLIPSIS = "…".encode()
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_URL = re.compile(
    r"[\w+:]+://((?P<user>[^:/\s]*)(:(?P<password>\S*))?@)?[^@/?\s]*(?P<path>(/[^?\s]*)?)(\?(?P<query>\S*))?"
)
# The fields of Google's keys that name things, and that logs and errors need to show.
_PUBLIC_FIELD = re.compile(
    r"type|(quota_)?project_id|client_(email|id)|universe_domain|(auth|token)_uri|\w+_cert_url"
)
_PASSWORD_FIELD = re.compile(r"(password|secret|token)$", re.IGNORECASE)
_PEM_LABEL = re.compile(r"-----[A-Z ]+-----")


class Masker:
    def __init__(self, secrets: Mapping[str, str] | None = None) -> None:
        self.secrets: dict[str, str] = {}  # each value, by its variable's name
        self._spellings: dict[str, bytes] = {}  # by the key that is stored beside a log
        self._sensitive: dict[str, bytes] = {}  # the lines of each secret whose parts are masked
        self._forms: list[bytes] = []
        self._pattern: Any = None
        self.add(secrets or {})

    def add(self, secrets: Mapping[str, str]) -> None:
        if secrets.items() <= self.secrets.items():
            return
        self.secrets |= secrets
        for name, secret in secrets.items():
            fields = list(_sensitive_fields(secret))
            ways = _spellings(secret)
            for number, password in enumerate(text for text, is_password in fields if is_password):
                ways |= {f"password-{number}-{way}": each for way, each in _spellings(password).items()}
            self._spellings |= {
                f"{name} {way}": each for way, each in ways.items() if len(each) >= MIN_SECRET_LENGTH
            }
            self._sensitive[name] = _bytes(_PEM_LABEL.sub("", "\n".join(text for text, _ in fields)))
        self._keys = {spelling: key for key, spelling in self._spellings.items()}
        self._forms = sorted(self._keys, key=len, reverse=True)
        self._owners = {
            line[start : start + MIN_PART_LENGTH]: name
            for name, text in self._sensitive.items()
            for line in text.splitlines()
            for start in range(len(line) - MIN_PART_LENGTH + 1)
        }
        self._pattern = _any_of([*self._forms, *self._owners]) if self._forms else None

    def spelling(self, key: str) -> bytes:
        """Return what a mask hides, by the key that `masks` gave."""
        if part := re.fullmatch(r"(\w+) part-(\d+)-(\d+)", key):
            return self._sensitive.get(part[1], b"")[int(part[2]) : int(part[3])] or MASK
        return self._spellings.get(key, MASK)

    def text(self, text: str) -> str:
        """Mask a message, in which a quotation may have been cut short with an ellipsis."""
        *cut, rest = self.data(text.encode(errors="replace")).split(ELLIPSIS)
        return ELLIPSIS.join([*map(self._without_beginning, cut), rest]).decode(errors="replace")

    def mapping(self, pairs: Mapping[str, str]) -> dict[str, str]:
        return {self.text(name): self.text(value) for name, value in pairs.items()}

    def _without_beginning(self, piece: bytes) -> bytes:
        for form in self._forms:
            for length in range(min(len(form), len(piece)), MIN_SECRET_LENGTH - 1, -1):
                if piece.endswith(form[:length]):
                    return piece[:-length] + MASK
        return piece

    def data(self, data: bytes) -> bytes:
        pieces, done = [], 0
        for start, end, _ in self._matches(data):
            pieces.append(data[done:start])
            done = end
        return MASK.join([*pieces, data[done:]]) if pieces else data

    def masks(self, data: bytes) -> Iterator[tuple[int, str]]:
        """Yield the offset of each mask in the masked data, and the key of what it hides."""
        shrunk = 0
        for start, end, key in self._matches(data):
            yield start - shrunk, key
            shrunk += end - start - len(MASK)

    def _matches(self, data: bytes, end: int = 0) -> Iterator[tuple[int, int, str]]:
        """Yield the start, end and key of each spelling or part of a secret: the longest at its place."""
        while self._pattern and (match := self._pattern.search(data, end)):
            (start, end), key = match.span(), self._keys.get(match[0], "")
            if name := self._owners.get(data[start : start + MIN_PART_LENGTH]):
                text = self._sensitive[name]
                part = _longest_start(data[start : start + len(text)].splitlines()[0], text)
                if not key or start + len(part) > end:
                    offset, end = text.find(part), start + len(part)
                    key = f"{name} part-{offset}-{offset + len(part)}"
            yield start, end, key

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """Split a stream into the part that can be masked now, and an end that may be the start of a secret."""
        if not self._forms or data.endswith(b"\n"):
            return data, b""
        line = data.rfind(b"\n") + 1
        cut = max(line, len(data) - len(self._forms[0]) + 1)
        for start, end, _ in self._matches(data, line):
            if start < cut < end:
                cut = start
        return data[:cut], data[cut:]


def _any_of(texts: list[bytes]) -> Any:
    """Return a pattern of RE2, which looks for thousands of texts as quickly as for one."""
    import re2

    options = search_options()
    options.case_sensitive = options.longest_match = True
    options.max_mem = 1 << 30
    return re2.compile(b"|".join(map(re2.escape, sorted(texts))), options)


def _longest_start(line: bytes, text: bytes) -> bytes:
    """Return the longest start of a line that occurs in a text."""
    return line[: bisect_left(range(len(line)), True, key=lambda last: line[: last + 1] not in text)]


def _sensitive_fields(value: Any, name: str = "") -> Iterator[tuple[str, bool]]:
    """Yield each text in a secret that is not public, and whether it is a password, which may be short."""
    if isinstance(value, str) and value.lstrip("\ufeff \t\r\n").startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lstrip("\ufeff"), strict=False)
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else ((name, each) for each in value):
            yield from _sensitive_fields(each, key)
    elif isinstance(value, str) and (url := _URL.fullmatch(value.strip())):
        # With no password, the secret is the user, as in git's URLs, or else the path, as in a webhook's.
        path = "" if _PUBLIC_FIELD.fullmatch(name) else url["path"]
        for text in (url["password"] or url["user"] or path, url["query"] or ""):
            yield from ((each, text == url["password"]) for each in (text, unquote(text)))
    elif isinstance(value, str) and not _PUBLIC_FIELD.fullmatch(name):
        yield value, bool(_PASSWORD_FIELD.search(name))


def _spellings(secret: str) -> dict[str, bytes]:
    """Return the ways in which programs write a secret, by names that are stored with logs. None spans lines."""
    texts: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, secret.splitlines())):
        texts |= {f"line-{number}": line, f"traced-{number}": line.replace("'", r"'\''")}
        texts[f"shlex-{number}"] = line.replace("'", "'\"'\"'")
    whole = secret.strip()
    raw = _bytes(whole)
    texts |= {
        "json": json.dumps(whole)[1:-1],
        "json-slashes": json.dumps(whole)[1:-1].replace("/", r"\/"),
        "json-unicode": json.dumps(whole, ensure_ascii=False)[1:-1],
        "url": quote(raw, safe=""),
        "url-path": quote(raw),
        "url-query": quote_plus(raw),
    }
    # Python escapes a single quote only in a string that also has a double one.
    for way, spell in (("repr", repr), ("ascii", ascii), ("bytes", lambda text: repr(_bytes(text))[1:])):
        texts |= {way: spell(whole)[1:-1], f"{way}-quoted": spell(f'"{whole}')[2:-1]}
    spellings = {way: _bytes(text) for way, text in texts.items()}
    for way, encoded in _in_base64(raw).items():
        spellings |= {f"base64-{way}": encoded, f"base64url-{way}": encoded.translate(_URL_SAFE)}
    return spellings


def _in_base64(raw: bytes) -> dict[str, bytes]:
    """Encode a secret alone, as `echo | base64` wraps it, and at each offset inside a longer text."""
    found = {"alone": base64.b64encode(raw)}
    for way, data in (("printf", raw), ("echo", raw + b"\n")):
        lines = base64.encodebytes(data).split()
        found |= {f"{way}-{number}": line for number, line in enumerate(lines) if len(line) > 4}
    for offset in range(3):  # without the characters that share bits with the text around it
        encoded = base64.b64encode(bytes(offset) + raw)
        found[f"inside-{offset}"] = encoded[(offset * 4 + 2) // 3 : (offset + len(raw)) * 4 // 3]
    return found


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
