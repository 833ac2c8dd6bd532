import base64
import json
import shlex
from urllib.parse import quote, quote_plus

import pytest

from seatrial.spec.masking import Masker

SECRETS = [
    "wJal/rXU+tnF EMI",
    "it's-a-key",
    'say "pass" now',
    "both ' and \" here",
    "pässwört/ü?>>",
    'säy "päss" now',
    "k/+" * 40,
]
SPELLINGS = {
    "quote": quote,
    "quote all": lambda text: quote(text, safe=""),
    "quote_plus": quote_plus,
    "json": json.dumps,
    "json unicode": lambda text: json.dumps(text, ensure_ascii=False),
    "repr": repr,
    "repr inside": lambda text: repr(f'"{text}'),
    "repr of bytes": lambda text: repr(text.encode())[1:],
    "ascii": ascii,
    "shlex": shlex.quote,
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "base64 for URLs": lambda text: base64.urlsafe_b64encode(text.encode()).decode(),
    "base64 wrapped": lambda text: base64.encodebytes(f"{text}\n".encode()).decode(),
}


@pytest.mark.parametrize("way", SPELLINGS)
def test_each_spelling_is_masked(way):
    for secret in SECRETS:
        masked = Masker({"KEY": secret}).text(SPELLINGS[way](secret))
        assert len(masked.replace("***", "").strip("'\"\n")) <= 4, (secret, masked)


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_a_secret_inside_longer_base64_is_masked(user):
    header = base64.b64encode(f"{user}:{SECRETS[0]}!".encode()).decode()
    before, after = Masker({"KEY": SECRETS[0]}).text(header).split("***")
    assert len(before) <= 6 and len(after) <= 5


TOKEN = "hf_" + base64.b32encode(bytes(range(7, 70))).decode().rstrip("=")
PEM_LINES = [base64.b64encode(bytes(range(n, n + 48))).decode() for n in (0, 100)]
KEY = {
    "type": "service_account",
    "project_id": "my-nightly-project",
    "private_key_id": "0f1e2d3c4b5a69788796",
    "private_key": "\n".join(["-----BEGIN PRIVATE KEY-----", *PEM_LINES, "-----END PRIVATE KEY-----\n"]),
    "client_email": "tests@my-nightly-project.iam.gserviceaccount.com",
    "token_uri": "https://oauth2.googleapis.com/token",
}
DATABASE = "postgresql://nightly:p%40ss/1@database.internal.example/results_of_tests"


@pytest.mark.parametrize(
    ("secret", "printed", "stored"),
    [
        (TOKEN, f"│ {TOKEN[:70]} │\n│ {TOKEN[70:]} │", "│ *** │\n│ *** │"),
        (TOKEN, f"{TOKEN[20:32]} {TOKEN[20:31]}", f"*** {TOKEN[20:31]}"),
        (json.dumps(KEY), f"id {KEY['private_key_id']}", "id ***"),
        (json.dumps(KEY), f"{PEM_LINES[0]}\r\n{PEM_LINES[1]}", "***\r\n***"),
        ("\ufeff" + json.dumps(KEY, indent=2), repr(PEM_LINES), "['***', '***']"),
        (json.dumps({"db": [{"password": "hunter2", "port": 5432}]}), "hunter2 5432", "*** 5432"),
        (DATABASE, "password=p@ss/1 or p%40ss/1", "password=*** or ***"),
        (DATABASE, "database.internal.example has no results_of_tests", None),
        ("redis://:pa55@cache:6379", "AUTH pa55", "AUTH ***"),
        (
            f"https://{TOKEN}@git.example/some-team/some-repo",
            f"{TOKEN} some-team/some-repo",
            "*** some-team/some-repo",
        ),
        ("https://hooks.example/services/T0/B0/abcdef", "POST /services/T0/B0/abcdef", "POST ***"),
        *(
            (
                json.dumps(KEY, indent=n),
                " ".join(KEY[k] for k in ("type", "project_id", "client_email", "token_uri")),
                None,
            )
            for n in (None, 2)
        ),
    ],
)
def test_parts_of_a_secret_are_masked_and_its_public_fields_are_not(secret, printed, stored):
    assert Masker({"KEY": secret}).text(printed) == (stored or printed)


@pytest.mark.parametrize("size", [1, 7, 50, 1000])
def test_parts_are_masked_alike_in_any_chunks_and_can_be_restored(size):
    secrets = {"A": TOKEN, "B": json.dumps(KEY), "C": DATABASE}
    printed = f"{'.' * 900}{TOKEN[5:60]}{PEM_LINES[1][3:]} p@ss/1 {TOKEN}{'.' * 900}{TOKEN[:30]}\n".encode()
    masker, held, stored = Masker(secrets), b"", b""
    for start in range(0, len(printed), size):
        safe, held = masker.split(held + printed[start : start + size])
        stored += masker.data(safe)
    assert stored.replace(b".", b"") == b"****** *** ******\n"
    for offset, key in reversed(list(masker.masks(printed))):
        stored = stored[:offset] + Masker(secrets).spelling(key) + stored[offset + 3 :]
    assert stored == printed
