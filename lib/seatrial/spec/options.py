"""A test's options for one kind of target, with the Kubernetes objects and the pod patch that it may bring."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field

from seatrial.spec.base import Listed, Script, Spec

Json = dict[str, Any]
Defaults = TypeVar("Defaults", bound="_Options")

MAX_BYTES, MAX_DEPTH, MAX_OBJECTS = 1_000_000, 32, 50  # etcd stores no object of over 1.5 MB
# A workload's name, of up to 39 characters, and a hyphen go before it, and some kinds allow only 63.
MAX_NAME = 23
_CLUSTER_WIDE = re.compile(r"Cluster.*|.*Class|Namespace|Node|PersistentVolume|CustomResourceDefinition")
# How Seatrial starts a host's scripts and reads their end.
_OUR_CONTAINER_FIELDS = ("command", "args", "image", "terminationMessagePath", "restartPolicy")
_MERGED_LISTS = {"volumes": "name", "env": "name", "volumeMounts": "mountPath", "initContainers": "name"}


def merge_key(field: str) -> str | None:
    """Return the key by which the items of a pod's list are merged, or None if it is not merged by key."""
    return "name" if field == "containers" else _MERGED_LISTS.get(field)


def _plain_json(value: Json) -> Json:
    """Return a copy that holds only what JSON has, so that it is the same after it is stored."""
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({error}); use dicts, lists, text and numbers") from None
    if len(text) > MAX_BYTES:
        raise ValueError(f"is over {MAX_BYTES:,} bytes; put large files in the image or in a bucket")
    copy: Json = json.loads(text)
    level: list[Any] = [copy]
    for _ in range(MAX_DEPTH):
        level = [
            x for v in level if isinstance(v, dict | list) for x in (v.values() if isinstance(v, dict) else v)
        ]
    if level:
        raise ValueError(f"is nested more than {MAX_DEPTH} deep; flatten it")
    return copy


def _object(body: Json) -> Json:
    version, kind, metadata = body.get("apiVersion"), body.get("kind"), body.get("metadata")
    if not (isinstance(version, str) and re.fullmatch(r"([a-z0-9][a-z0-9.-]*/)?v\w+", version)):
        raise ValueError('needs an apiVersion, as in "v1"')
    if not (isinstance(kind, str) and re.fullmatch(r"[A-Z]\w*", kind)):
        raise ValueError('needs a kind, as in "ConfigMap"')
    if kind == "Secret":
        raise ValueError("is a Secret, whose values would be stored with the test; use Test(secrets=[…])")
    if _CLUSTER_WIDE.fullmatch(kind):
        raise ValueError(
            f"a {kind} is in no namespace, so it cannot go with a workload; create it once yourself"
        )
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if not (isinstance(name, str) and re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name)):
        raise ValueError("needs a metadata.name of small letters, digits, - and .")
    if len(name) > (limit := MAX_NAME if kind == "Service" else 200):
        raise ValueError(f"has a name of over {limit} characters; shorten it")
    if extra := sorted(body["metadata"].keys() - {"name", "labels", "annotations"}):
        raise ValueError(f"sets metadata.{extra[0]}, which Seatrial or the cluster sets; remove it")
    _check_metadata(body["metadata"])
    if kind == "ConfigMap" and not _is_text_map(body.get("data", {})):
        raise ValueError("has data that is not text; put each value in quotes")
    return body


def _distinct(objects: tuple[Json, ...]) -> tuple[Json, ...]:
    names = [f"{each['kind']} {each['metadata']['name']!r}" for each in objects]
    if len(names) > MAX_OBJECTS:
        raise ValueError(f"holds over {MAX_OBJECTS} objects; merge some")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"holds the {twice} twice; rename one")
    return objects


def _is_text_map(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(text, str) for text in value.values())


def _check_metadata(metadata: Json) -> None:
    for field in ("labels", "annotations"):
        if not _is_text_map(given := metadata.get(field, {})):
            raise ValueError(f"metadata.{field} must map names to text; put each value in quotes")
        if ours := [name for name in given if name.startswith("seatrial.dev/")]:
            raise ValueError(f"{ours[0]} is Seatrial's own; choose another prefix")


def _pod_patch(patch: Json) -> Json:
    for field, value in patch.items():
        if field not in ("metadata", "spec"):
            raise ValueError(f'a pod template has only metadata and spec; write {{"spec": {{{field!r}: …}}}}')
        if not isinstance(value, dict):
            raise ValueError(f"{field} must be a dict")
    _check_metadata(patch.get("metadata", {}))
    spec = patch.get("spec", {})
    if "template" in spec:
        raise ValueError("is a patch of a Job; give only what is under its spec.template")
    if "restartPolicy" in spec:
        raise ValueError("sets restartPolicy, which would hide a failure; use max_restarts")
    for holder in [spec, *_items(spec, "containers"), *_items(spec, "initContainers")]:
        for field, key in _MERGED_LISTS.items():
            if not all(isinstance(item.get(key), str) for item in _items(holder, field)):
                raise ValueError(f"each item of {field} needs a {key}")
        if ours := [each["name"] for each in _items(holder, "env") if each["name"].startswith("SEATRIAL_")]:
            raise ValueError(f"{ours[0]} is Seatrial's own; choose another name")
    return patch


def _items(holder: Json, field: str) -> list[Json]:
    items = holder.get(field, [])
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ValueError(f"{field} must be a list of dicts")
    return items


def container_problems(patch: Json, own: Sequence[str]) -> Iterator[str]:
    """Yield what is wrong with a patch's containers, given the names of those that run the scripts."""
    for container in patch.get("spec", {}).get("containers", []):
        name = container.get("name")
        if name is None or name in own:
            for field in filter(container.__contains__, _OUR_CONTAINER_FIELDS):
                yield f"pod_patch sets {field} of the container that runs the scripts; remove that"
        elif "image" not in container:
            yield (
                f"pod_patch adds a container {name!r} with no image; "
                f"to patch the test's own, leave the name out or write {own[0]!r}"
            )


_Plain = Annotated[Json, AfterValidator(_plain_json)]
Objects = Annotated[tuple[Annotated[_Plain, AfterValidator(_object)], ...], Listed, AfterValidator(_distinct)]
PodPatch = Annotated[_Plain, AfterValidator(_pod_patch)]


# The exit codes that `max_restarts` applies to: MaxText's request for a restart, and deaths by a signal.
RESTART_CODES = (42, *range(127, 256))


def shaped(pattern: str, fix: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:80]!r} is not valid; {fix}")
        return text

    return AfterValidator(check)


_NAME_FIX = "use up to 63 small letters, digits, - and ., with a letter or digit at each end"
KubernetesName = Annotated[str, shaped(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", _NAME_FIX)]
GoogleName = Annotated[
    str, shaped(r"[a-z]([a-z0-9.:-]{0,98}[a-z0-9])?", "give the bare id: small letters, digits and -")
]
Topology = Annotated[str, shaped(r"[1-9]\d{0,3}(x[1-9]\d{0,3}){1,2}", "write it as in '4x8' or '4x4x8'")]
Folder = Annotated[str, shaped(r"(/\w[\w.-]*)*", "give an absolute path, as in '/local'")]
RuntimeVersion = Annotated[str, shaped(r"[a-z0-9][\w.-]{0,99}", "write it as in 'tpu-ubuntu2204-base'")]
BootImage = Annotated[
    str,
    shaped(
        r"projects/[a-z0-9.:-]+/global/images/(family/)?[a-z0-9-]+",
        "write projects/PROJECT/global/images/NAME, or …/images/family/FAMILY",
    ),
]
Glob = Annotated[str, shaped(r"[^\0\n\r]{1,1000}", "give one glob, as in 'logs/*.json'")]


class _Options(Spec):
    """The base of all options. None means "not set here", which survives being stored."""

    def over(self, defaults: Defaults) -> Defaults:
        return defaults.model_copy(update=self.model_dump(exclude={"kind"}, exclude_none=True))


class KubernetesOptions(_Options):
    """A test's options on any Kubernetes cluster. See docs/gke.md for each field."""

    kind: Literal["kubernetes"] = "kubernetes"
    priority: KubernetesName | None = None
    max_restarts: int | None = Field(default=None, ge=0, le=100)
    objects: Objects | None = None
    pod_patch: PodPatch | None = None


# No subclass of those, since stored fingerprints go by the order of its fields.
class GkeOptions(_Options):
    """A test's options on GKE. See docs/gke.md for each field."""

    kind: Literal["gke"] = "gke"
    topology: Topology | None = None
    priority: KubernetesName | None = None
    max_restarts: int | None = Field(default=None, ge=0, le=100)
    ramdisk: Folder | None = None  # "" turns off a target's default
    pathways: bool | None = None
    # Left out when unset, so that the fingerprints of targets that were stored without them still match.
    objects: Objects | None = Field(default=None, exclude_if=lambda value: value is None)
    pod_patch: PodPatch | None = Field(default=None, exclude_if=lambda value: value is None)


class VmOptions(_Options):
    """A test's options on VMs. See docs/vms.md for each field."""

    kind: Literal["vm"] = "vm"
    runtime_version: RuntimeVersion | None = None
    all_workers: bool | None = None  # all of them, unless it is False
    machine_type: GoogleName | None = None
    boot_image: BootImage | None = None
    disk_gb: int | None = Field(default=None, ge=10, le=65_536)
    local_ssds: int | None = Field(default=None, ge=0, le=32)
    install_driver: bool | None = None
    collect: Annotated[tuple[Glob, ...], Listed] | None = None
    teardown: Script | None = None


Options = Annotated[KubernetesOptions | GkeOptions | VmOptions, Field(discriminator="kind")]
