"""Where to look first when a test fails: what is different since it last passed."""

from collections.abc import Sequence

from seatrial.spec.result import Result


def since_last_pass(result: Result, past: Sequence[Result]) -> list[str]:
    """`past` is one result a night, oldest first."""
    last = next((night for night in reversed(past) if night.passed), None)
    if last is None:
        return []
    since = f"since its last pass, on {last.date}"
    if last.definition is None:
        return [f"what changed {since}, was not recorded"]
    changed = {
        f"the image ({_short(last.image)} → {_short(result.image)})": _bytes(last.image)
        != _bytes(result.image),
        "the test's definition": last.definition != result.definition,
        f"the target ({last.target} → {result.target})": last.target != result.target,
        "the target's settings": last.target == result.target and last.placement != result.placement,
        f"the code version ({last.code_version} → {result.code_version})": last.code_version
        != result.code_version,
    }
    if named := [what for what, differs in changed.items() if differs]:
        return [f"changed {since}: {'; '.join(named)}"]
    return [f"the image, definition, target and code version are the same {since}"]


def in_chain(result: Result, earlier: Sequence[Result]) -> list[str]:
    """`earlier` are tonight's tests that ran the same script just before it, such as pinned before stable."""
    meanings = {
        "passed": "passed with another image, which points to this image's dependencies",
        "failed": "failed too, with another image, which points to what they share: the code or the test",
    }
    return [
        f"{other.id} {meanings[other.verdict]}"
        for other in earlier
        if other.verdict in meanings and _bytes(other.image) != _bytes(result.image)
    ]


def _bytes(image: str | None) -> str:
    """The digest, if it is known: a new tag on the same bytes is no change."""
    return (image or "none").rpartition("@")[2]


def _short(image: str | None) -> str:
    name, _, digest = (image or "none").rpartition("/")[2].partition("@sha256:")
    return f"{name}@{digest[:12]}" if digest else name
