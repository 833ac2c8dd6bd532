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
