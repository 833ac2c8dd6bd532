"""Say what has changed since a failing test last passed, which is where to look first."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from statistics import median

from seatrial.history.nights import BASELINE_NIGHTS, Packages
from seatrial.spec.names import image_digest
from seatrial.spec.result import Result
from seatrial.spec.text import shortened

MAX_NAMED = 8  # packages, or fields of the definition
# These are named first, as the likeliest culprits.
_FRAMEWORKS = ("jax", "libtpu", "torch", "tensorflow", "python", "nvidia", "triton", "flax", "orbax", "numpy")
# A date with its time and what follows, as in run names; Trainer's form of that; and an object's address.
_DIFFERS_EVERY_RUN = (
    r"\d{4}-\d\d-\d\d[-_T]\d\d[\w:.-]*|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d[\w.-]*|\b0x[0-9a-f]{8,}"
)
_OF_THE_RUN = re.compile(r"\b(run_(name|id)|(output|logging|tensorboard|metrics|checkpoint)_dir)$")


def since_last_pass(result: Result, past: Sequence[Result], packages: Packages) -> list[str]:
    """Describe what changed before a failure began. `past` is one result a night, oldest first."""
    nights = [*past, result]
    passed = [index for index, night in enumerate(past) if night.passed]
    first = first_bad_night(nights)
    good = max((index for index in passed if index < first), default=None)
    if good is None:
        return []
    if good == passed[-1]:
        return [_describe(past[good], result, f"since its last pass, on {past[good].date}", packages)]
    # A regression's first nights pass, so its cause came before them.
    span = f"between its last good night, {past[good].date}, and its first slow night, {nights[first].date}"
    lines = [_describe(past[good], nights[first], span, packages)]
    if later := changes_between(nights[first], result, packages):
        lines.append(f"changed after that: {'; '.join(later)}")
    return lines


def settings_since_last_pass(result: Result, passes: Sequence[Result]) -> list[str]:
    """Describe the trainer's settings that differ from the last pass's. `passes` are oldest first."""
    changed = _changed_settings(passes[-1], result, *passes[-2:-1]) if passes else []
    return [f"its trainer's settings changed since {passes[-1].date}: {_listed(changed)}"] if changed else []


def _changed_settings(before: Result, after: Result, earlier: Result | None = None) -> list[str]:
    """Describe the settings that differ, but for those that had also changed between `earlier` and `before`."""
    old, new, older = _settings(before), _settings(after), _settings(earlier) if earlier else {}
    names = [name for name in sorted({*old, *new}) if old and new and old.get(name) != new.get(name)]
    steady = [name for name in names if name not in older or older[name] == old.get(name) or name not in new]
    return [_changed(name, old.get(name), new.get(name)) for name in steady]


def _settings(result: Result) -> dict[str, str]:
    """Return what a trainer wrote as TensorBoard text, less the names of the run. JSON is split by its keys."""
    settings: dict[str, str] = {}
    for tag, text in result.texts.items():
        name, fields = tag.removesuffix("/text_summary"), None
        with suppress(ValueError, RecursionError):
            fields = json.loads(text)
        if isinstance(fields, dict):
            settings |= {
                f"{name}.{key}": json.dumps(value, ensure_ascii=False) for key, value in fields.items()
            }
        else:
            settings[name] = text
    run_name = PurePosixPath(result.output or "").name or result.run_id
    own = re.compile("|".join([re.escape(run_name), re.escape(result.run_id), _DIFFERS_EVERY_RUN]))
    return {
        name: " ".join(own.sub("…", text).split())
        for name, text in settings.items()
        if not _OF_THE_RUN.search(name)
    }


def first_bad_night(nights: Sequence[Result]) -> int:
    """Return the index of the first night of the last night's failure, even if that night still passed.

    `NoRegression` fails a test only after several slow nights, and one lucky night may lie between two of them.
    """
    judged = [index for index, night in enumerate(nights) if night.verdict in ("passed", "failed")]
    first = len(nights) - 1
    regressed = {check.regressed for check in nights[-1].checks if check.regressed and not check.passed}
    lucky = False
    for index in reversed(judged):
        night = nights[index]
        if not night.passed or any(check.regressed in regressed for check in night.checks):
            first, lucky = index, False
        elif not lucky and any(_is_nearly_as_slow(night, nights, label) for label in regressed):
            first = index  # it was not judged, as when xlml recorded it
        elif lucky or not regressed:
            break
        else:
            lucky = True
    return first


def _is_nearly_as_slow(night: Result, nights: Sequence[Result], label: str) -> bool:
    """Return whether a night's value is far nearer to the last night's than to the usual one."""
    values = [each.metrics.get(label) for each in nights if each.passed][-BASELINE_NIGHTS:]
    known = [value for value in values if value is not None]
    value, last = night.metrics.get(label), nights[-1].metrics.get(label)
    if value is None or last is None or not known:
        return False
    return 3 * abs(value - last) < abs(value - median(known))


def all_changes(before: Result, after: Result, packages: Packages) -> list[str]:
    """Return a line for each package, field and other thing that differs between two runs, leaving none out."""
    if unknown := [each.date for each in (before, after) if each.definition is None]:
        return [f"what ran on {date} was not recorded" for date in unknown]
    lines = []
    if image_digest(before.image) != image_digest(after.image):
        lines.append(f"image: {before.image or 'none'} → {after.image or 'none'}")
    lines += [f"package {each}" for each in _changed_packages(packages(before), packages(after))]
    lines += [f"setting {each}" for each in _changed_settings(before, after)]
    if before.spec and after.spec:
        lines += [f"definition: {each}" for each in _changed_fields(before.spec, after.spec, 300)]
    elif before.definition != after.definition:
        lines.append("definition: its fields were not recorded")
    if before.workdir != after.workdir:
        lines.append(_changed("workdir", before.workdir, after.workdir))
    return lines + _changed_target(before, after) + _changed_code(before, after)


def changes_between(before: Result, after: Result, packages: Packages) -> list[str]:
    """Return a phrase for each thing that differs between two runs of a test."""
    changes = ["the code sent with --workdir"] if before.workdir != after.workdir else []
    if image_digest(before.image) != image_digest(after.image):
        changes.append(f"the image ({_short_image(before.image)} → {_short_image(after.image)})")
    if changed := _changed_packages(packages(before), packages(after)):
        changes.append(f"packages ({_listed(changed)})")
    if before.definition != after.definition:
        fields = _listed(_changed_fields(before.spec, after.spec, 60))
        changes.append(f"the test's definition ({fields})" if fields else "the test's definition")
    return changes + _changed_target(before, after) + _changed_code(before, after)


def _changed_target(before: Result, after: Result) -> list[str]:
    if before.target != after.target:
        return [f"the target ({before.target} → {after.target})"]
    return ["the target's settings"] if before.placement != after.placement else []


def compare_with_earlier_images(result: Result, earlier: Sequence[Result]) -> list[str]:
    """Say what tonight's earlier runs of the same script with another image imply, such as pinned before stable."""
    meanings = {
        "passed": "passed with another image, which points to this image's dependencies",
        "failed": "failed too, with another image, which points to what they share: the code or the test",
    }
    return [
        f"{other.id} {meanings[other.verdict]}"
        for other in earlier
        if other.verdict in meanings and image_digest(other.image) != image_digest(result.image)
    ]


def _describe(before: Result, after: Result, span: str, packages: Packages) -> str:
    if before.definition is None:
        return f"what changed {span}, was not recorded"
    if changes := changes_between(before, after, packages):
        return f"changed {span}: {'; '.join(changes)}"
    are_known = packages(before) and packages(after)
    same = f"image, {'packages, ' if are_known else ''}definition, target"
    code = "commit" if before.commit and after.commit else "suite file"
    caveat = ", but both runs had uncommitted changes" if before.dirty and after.dirty else ""
    return f"the {same} and {code} are the same {span}{caveat}{'' if are_known else '; its packages are unknown'}"


def _changed_packages(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    if not (before and after):
        return []
    names = [name for name in {*before, *after} if before.get(name) != after.get(name)]
    names.sort(
        key=lambda name: (not name.startswith(_FRAMEWORKS), name not in before or name not in after, name)
    )
    return [_changed(name, before.get(name), after.get(name)) for name in names]


def _changed_fields(before: Mapping[str, str], after: Mapping[str, str], longest: int) -> list[str]:
    """Describe the fields that differ. One that is long, has escapes or is stored as a fingerprint is only named."""
    if not (before and after):
        return []
    pairs = {name: (before.get(name), after.get(name)) for name in sorted({*before, *after})}
    return [
        name
        if any(text.startswith("#") or "\\" in text or len(text) > longest for text in filter(None, pair))
        else _changed(name, *pair, 300)
        for name, pair in pairs.items()
        if pair[0] != pair[1]
    ]


def _changed(name: str, before: str | None, after: str | None, length: int = 160) -> str:
    if before is None or after is None:
        return f"{name} {after} added" if before is None else f"{name} {before} removed"
    return shortened(f"{name} {before} → {after}", length)


def _changed_code(before: Result, after: Result) -> list[str]:
    changes = []
    (old_version, _, old_file), (version, _, file) = (
        (each.code_version or "").rpartition("+") for each in (before, after)
    )
    if before.commit and after.commit and before.commit != after.commit:
        dirty = ", with uncommitted changes" if before.dirty or after.dirty else ""
        changes.append(f"the code (commits {before.commit[:12]}..{after.commit[:12]}{dirty})")
    elif before.commit and after.commit and before.dirty != after.dirty:
        changes.append(
            f"the code (uncommitted changes {'now' if after.dirty else 'then'}, on {after.commit[:12]})"
        )
    elif old_file != file:
        changes.append("the suite's file")
    if old_version and version and old_version != version:
        changes.append(f"Seatrial ({old_version} → {version})")
    return changes


def _listed(phrases: Sequence[str]) -> str:
    more = [f"and {len(phrases) - MAX_NAMED} more"] if len(phrases) > MAX_NAMED else []
    return ", ".join([*phrases[:MAX_NAMED], *more])


def _short_image(image: str | None) -> str:
    name, _, digest = (image or "none").rpartition("/")[2].partition("@sha256:")
    return f"{name}@{digest[:12]}" if digest else name
