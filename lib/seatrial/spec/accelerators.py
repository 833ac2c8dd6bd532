"""What an accelerator's name means: chips, hosts, topology and Google's labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seatrial.spec.base import Spec
from seatrial.spec.errors import BadInput

GpuNetwork = Literal["tcpx", "tcpxo", "rdma"]


@dataclass(frozen=True)
class Hardware:
    """One TPU slice, one GPU node, or a group of CPU hosts."""

    name: str
    kind: Literal["tpu", "gpu", "cpu"]
    family: str
    chips: int
    hosts: int
    machine_type: str | None = None
    label: str | None = None  # GKE's node label; for a GPU also Compute Engine's type
    topology: str | None = None  # None where no shape is the agreed one
    gpu_network: GpuNetwork | None = None
    vcpus: int | None = None
    resource: str | None = None  # Kubernetes' name for a chip
    node_selector: dict[str, str] = field(default_factory=dict)  # the site's, in place of Google's labels
    gres: str | None = None  # Slurm's request for one node

    @property
    def chips_per_host(self) -> int:
        return self.chips // self.hosts


_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9][a-z0-9.-]{0,252}/"
_GRES = r"[A-Za-z][A-Za-z0-9_]*(:[A-Za-z0-9_.+-]+){0,2}"


class Accelerator(Spec):
    """A site's own hardware, or its own shape of hardware that Seatrial knows. See docs/own-hardware.md."""

    name: str = Field(pattern=f"^{_WORD}$")
    chips: int | None = Field(default=None, ge=0, le=1024)  # of one host
    resource: str | None = Field(default=None, pattern=f"^{_DOMAIN}{_WORD}$")
    node_selector: dict[
        Annotated[str, Field(pattern=f"^({_DOMAIN})?{_WORD}$")],
        Annotated[str, Field(pattern=f"^({_WORD})?$")],
    ] = Field(default_factory=dict)
    gres: str | None = Field(default=None, pattern=f"^{_GRES}(,{_GRES})*$")

    @property
    def hardware(self) -> Hardware:
        shape = self._shape()
        # Slurm would take a missing count for 1.
        has_count = not shape.chips or re.search(r",|:\d+$", self.gres or "")
        gres = self.gres and (self.gres if has_count else f"{self.gres}:{shape.chips_per_host}")
        return replace(
            shape,
            resource=self.resource or shape.resource,
            node_selector=self.node_selector,
            gres=gres or shape.gres,
        )

    def _shape(self) -> Hardware:
        known, chips = in_table(self.name), self.chips
        if known and chips in (None, known.chips_per_host):
            return known
        if chips is None:
            raise ValueError(f"{self.name!r} is not in Seatrial's table; add chips=…, the number on one host")
        if known and known.kind == "tpu":
            if not chips or known.chips % chips:
                raise ValueError(
                    f"{self.name} has {known.chips} chips, so no host has {chips}; correct chips"
                )
            return _with_chips_per_host(known, chips)
        if chips:
            return _gpus(self.name, family_of(self.name), chips, None, known.label if known else None)
        return Hardware(self.name, "cpu", family_of(self.name), 0, 1)

    @model_validator(mode="after")
    def _is_one_shape(self) -> Self:
        hardware = self.hardware
        counts = re.findall(r"(?:^|,)gpu(?::[^,]*?)??(?::(\d+))?(?=,|$)", hardware.gres or "")
        if counts and (asked := sum(int(count or 1) for count in counts)) != hardware.chips_per_host:
            raise ValueError(
                f"gres asks for {asked} GPUs, and chips is {hardware.chips_per_host}; correct one"
            )
        if self.resource and not hardware.chips:
            raise ValueError("with no chips it takes no resource; correct chips, or leave out resource")
        return self


@dataclass(frozen=True)
class _TpuFamily:
    cores_per_chip: int
    dimensions: int
    min_chips: int
    max_chips: int
    label: str | None = None
    machine: str | None = None


_TPUS = {
    "v2": _TpuFamily(2, 2, 4, 256),
    "v3": _TpuFamily(2, 2, 4, 1024),
    "v4": _TpuFamily(2, 3, 4, 4096, "tpu-v4-podslice", "ct4p-hightpu"),
    "v5litepod": _TpuFamily(1, 2, 1, 256, "tpu-v5-lite-podslice", "ct5lp-hightpu"),
    "v5p": _TpuFamily(2, 3, 4, 8960, "tpu-v5p-slice", "ct5p-hightpu"),
    "v6e": _TpuFamily(1, 2, 1, 256, "tpu-v6e-slice", "ct6e-standard"),
    "tpu7": _TpuFamily(2, 3, 1, 256, "tpu7", "tpu7-standard"),
    "tpu7x": _TpuFamily(2, 3, 1, 9216, "tpu7x", "tpu7x-standard"),
}
_SMALL_3D = {1: "1x1x1", 4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4"}
_FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16"}
_FLAT |= {256: "16x16", 512: "16x32", 1024: "32x32"}
# Sizes with several shapes have an agreed one only up to here, and at the sizes listed.
_AGREED_UP_TO = {"v4": 256, "v5p": 6144, "tpu7x": 6144}
_ALSO_AGREED = {"v4": {512, 768, 1024, 2048}, "v5p": {6912, 8960}, "tpu7x": {6912, 8192, 8960, 9216}}
_LONGEST_SIDE = 256

# family: (label, the network of a whole node, {GPUs: machine type})
_GPUS: dict[str, tuple[str, GpuNetwork | None, dict[int, str]]] = {
    "v100": ("nvidia-tesla-v100", None, {n: f"n1-standard-{8 * n}" for n in (1, 2, 4)}),
    "t4": ("nvidia-tesla-t4", None, {n: f"n1-standard-{8 * n}" for n in (1, 2, 4)}),
    "l4": ("nvidia-l4", None, {n: f"g2-standard-{12 * n}" for n in (1, 2, 4, 8)}),
    "a100-40gb": ("nvidia-tesla-a100", None, {n: f"a2-highgpu-{n}g" for n in (1, 2, 4, 8)}),
    "a100-80gb": ("nvidia-a100-80gb", None, {n: f"a2-ultragpu-{n}g" for n in (1, 2, 4, 8)}),
    "h100-80gb": ("nvidia-h100-80gb", "tcpx", {n: f"a3-highgpu-{n}g" for n in (1, 2, 4, 8)}),
    "h100-mega-80gb": ("nvidia-h100-mega-80gb", "tcpxo", {8: "a3-megagpu-8g"}),
    "h200-141gb": ("nvidia-h200-141gb", "rdma", {8: "a3-ultragpu-8g"}),
    "b200": ("nvidia-b200", "rdma", {8: "a4-highgpu-8g"}),
}
_RACKS = {
    "gb200-4": "a4x-highgpu-4g",
    "gb200-4-nolssd": "a4x-highgpu-4g-nolssd",
    "gb300-4": "a4x-maxgpu-4g-metal",
}
_CPU = re.compile(
    r"(?P<machine>(?P<family>[a-z]\d[a-z]?-[a-z]+)-(?P<vcpus>[1-9]\d*))-(?P<hosts>[1-9]\d{0,3})"
)


def in_table(name: str) -> Hardware | None:
    if cpu := _CPU.fullmatch(name):
        hosts, vcpus = int(cpu["hosts"]), int(cpu["vcpus"])
        return Hardware(name, "cpu", cpu["family"], 0, hosts, cpu["machine"], vcpus=vcpus)
    return _known().get(name)


def family_of(name: str) -> str:
    """Return the kind of chip: the table's, or else the name without its count, as mi300x is of mi300x-8."""
    return known.family if (known := in_table(name)) else re.sub(r"(?<=.)-\d{1,2}$", "", name)


def parse_accelerator(name: str, own: Sequence[Accelerator] = ()) -> Hardware:
    if found := next((each.hardware for each in own if each.name == name), in_table(name)):
        return found
    family, size = re.fullmatch(r"(?s)(.*?)(?:-(\d+))?", _normalized(name)).groups()  # type: ignore[union-attr]
    wanted, matching = int(size[:9] if size else 0), families(family, own)
    nearest = [min(members, key=lambda each: abs(_size(each) - wanted)).name for members in matching.values()]
    fix = f"did you mean {' or '.join(map(repr, nearest))}? " if nearest and family else ""
    fix += "`seatrial accelerators` lists the names, and Site(accelerators=[…]) adds one"
    raise BadInput(f"unknown accelerator {name!r}; {fix}")


def families(name: str = "", own: Sequence[Accelerator] = ()) -> dict[str, list[Hardware]]:
    """Return the accelerators of each family that a name may mean, as "a100" means two. No name means all."""
    found: dict[str, list[Hardware]] = defaultdict(list)
    known = _known() | {each.name: each.hardware for each in own}
    for each in sorted(known.values(), key=lambda each: (each.kind != "tpu", each.family, _size(each))):
        found[each.family].append(each)
    name = _normalized(name)
    # One letter or digit apart is other hardware, as with a100 and v100, so only a long name may be misspelt.
    meant = [each for each in found if not name or f"{_normalized(each)}-".startswith(f"{name}-")]
    misspelt = [each for each in get_close_matches(name, found, cutoff=0.85) if each[:2] == name[:2]]
    same_model = [each for each in found if each.partition("-")[0] == name.partition("-")[0]]
    return {each: found[each] for each in meant or same_model or (misspelt if len(name) > 5 else [])}


def _normalized(name: str) -> str:
    plain = re.sub(r"[_\s]", "-", name.strip().lower()).removeprefix("nvidia-").removeprefix("tesla-")
    return re.sub(r"^v5e\b", "v5litepod", plain)


def _size(accelerator: Hardware) -> int:
    """Return the number that ends an accelerator's name."""
    return accelerator.chips * (_TPUS[accelerator.family].cores_per_chip if accelerator.kind == "tpu" else 1)


@cache
def _known() -> dict[str, Hardware]:
    found = [slice_ for family in _TPUS for slice_ in _slices(family)]
    found += [
        replace(_with_chips_per_host(each, 8), name=f"{each.name}-1host")
        for each in found
        if each.name in ("v5litepod-8", "v6e-8")
    ]
    for family, (label, network, machines) in _GPUS.items():
        # A part of a node has no machine type, unless Google sells one, and none of the node's networks.
        for count in (n for n in (1, 2, 4, 8) if n <= max(machines)):
            gpus = _gpus(f"{family}-{count}", family, count, machines.get(count), label)
            found.append(replace(gpus, gpu_network=network if count == 8 else None))
    for name, machine in _RACKS.items():
        family = name.partition("-")[0]
        gpus = _gpus(name, family, 4, machine, f"nvidia-{family}")
        found.append(replace(gpus, topology="1x72", gpu_network="rdma"))
    return {accelerator.name: accelerator for accelerator in found}


def _gpus(name: str, family: str, count: int, machine: str | None, label: str | None) -> Hardware:
    return Hardware(
        name, "gpu", family, count, 1, machine, label, resource="nvidia.com/gpu", gres=f"gpu:{count}"
    )


def _with_chips_per_host(tpu: Hardware, chips: int) -> Hardware:
    machine = _TPUS[tpu.family].machine
    return replace(tpu, hosts=tpu.chips // chips, machine_type=machine and f"{machine}-{chips}t")


def _slices(name: str) -> list[Hardware]:
    family = _TPUS[name]
    topologies = _FLAT if family.dimensions == 2 else _SMALL_3D | _cuboids(name)
    return [
        Hardware(
            name=f"{name}-{chips * family.cores_per_chip}",
            kind="tpu",
            family=name,
            chips=chips,
            hosts=max(1, chips // 4),
            machine_type=family.machine and f"{family.machine}-{min(chips, 4)}t",
            label=family.label,
            topology=topology,
            resource="google.com/tpu",
        )
        for chips, topology in topologies.items()
        if family.min_chips <= chips <= family.max_chips
    ]


def _cuboids(family: str) -> dict[int, str | None]:
    """Return each size's default topology: from 64 chips, the most compact with sides that are multiples of 4."""
    limit = _TPUS[family].max_chips
    shapes: dict[int, list[tuple[int, int, int]]] = {}
    for x in range(4, 21, 4):
        for y in range(x, 49, 4):
            for z in range(y, min(_LONGEST_SIDE, limit // (x * y)) + 1, 4):
                shapes.setdefault(x * y * z, []).append((x, y, z))
    topologies: dict[int, str | None] = {}
    for chips, options in shapes.items():
        agreed = (
            len(options) == 1 or chips <= _AGREED_UP_TO.get(family, limit) or chips in _ALSO_AGREED[family]
        )
        compact = min(options, key=lambda sides: (sides[2], sum(sides)))
        topologies[chips] = "x".join(map(str, compact)) if agreed else None
    return topologies
