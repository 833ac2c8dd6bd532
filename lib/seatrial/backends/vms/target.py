"""Targets whose tests run on VMs, over SSH."""

import re
from collections.abc import Iterator
from shlex import quote
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self, cast

from pydantic import Field, model_validator

from seatrial.spec.options import GoogleName, VmOptions, shaped
from seatrial.spec.target import Target
from seatrial.spec.test import Test, Variable

if TYPE_CHECKING:
    from seatrial.backends.base import Backend
    from seatrial.site.model import Site

_NAME = r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?"
_PROJECT = r"(https://www\.googleapis\.com/compute/v1/)?projects/[a-z][a-z0-9.:-]{0,99}/"
_REGION = r"[a-z]+-[a-z]+\d+"

Name = Annotated[str, shaped(_NAME, "give the bare name: up to 63 small letters, digits and -")]
Zone = Annotated[str, shaped(rf"{_REGION}-[a-z][a-z0-9]*", "give a zone, as in 'us-central2-b'")]
Network = Annotated[
    str,
    shaped(
        rf"(({_PROJECT})?global/networks/)?{_NAME}", "write NAME, or projects/PROJECT/global/networks/NAME"
    ),
]
Subnetwork = Annotated[
    str,
    shaped(
        rf"(({_PROJECT})?regions/{_REGION}/subnetworks/)?{_NAME}",
        "write NAME, or projects/PROJECT/regions/REGION/subnetworks/NAME",
    ),
]
Reservation = Annotated[
    str,
    shaped(
        rf"(projects/[a-z0-9.:-]+/((locations|zones)/[a-z0-9-]+/)?reservations/)?{_NAME}",
        "give the reservation's name, or its whole path from projects/",
    ),
]
Email = Annotated[str, shaped(r"[\w.+-]+@[a-z0-9.-]+", "give the service account's email address")]
User = Annotated[str, shaped(r"[a-z_][a-z0-9_.-]{0,31}", "use up to 32 small letters, digits, _, . and -")]

# The options that describe a Compute Engine VM that is yet to be made.
_OF_A_NEW_VM = ("machine_type", "boot_image", "disk_gb", "local_ssds", "install_driver")


class _Vms(Target):
    project: GoogleName
    zone: Zone
    billing: Literal["on_demand", "reserved", "spot", "flex_start"] = "on_demand"
    reservation: Reservation | None = None  # with billing="reserved"; None takes any that fits
    network: Network = "default"
    subnetwork: Subnetwork | None = None
    service_account: Email | None = None
    external_ips: bool = True
    connect_by: Literal["internal", "external"] = "internal"
    ssh_user: User = "seatrial"
    ssh_port: int = Field(default=22, ge=1, le=65_535)
    # The secret that holds a key of ssh_user's. Left out when unset, so that stored fingerprints still match.
    os_login_key: Variable | None = Field(default=None, exclude_if=lambda value: value is None)
    options: VmOptions = VmOptions()

    _roles: ClassVar[tuple[str, ...]] = ("roles/compute.instanceAdmin.v1",)
    _agent_role: ClassVar[str | None] = None  # what Google's own agent needs in a shared network's project

    def backend(self, site: "Site") -> "Backend":
        from seatrial.backends.vms.backend import VmBackend

        return VmBackend(site.name, cast("TpuVms | GpuVms", self), site.google(), site.load_secret)

    def grants(self) -> Iterator[str]:
        from seatrial.backends.google import MEMBER, on_project

        yield from (on_project(self.project, role) for role in self._roles)
        number = f"$(gcloud projects describe {quote(self.project)} --format 'value(projectNumber)')"
        account = self.service_account or f'"{number}-compute@developer.gserviceaccount.com"'
        grant = f"gcloud iam service-accounts add-iam-policy-binding {account}"
        act_as = "roles/iam.serviceAccountUser"
        yield f"{grant} {MEMBER} --role {act_as}"
        for network in (self.network, self.subnetwork or ""):
            if (host := re.search(r"projects/([^/]+)/", network)) and host[1] != self.project:
                yield on_project(host[1], "roles/compute.networkUser")
                if self._agent_role:
                    agent = f'--member "serviceAccount:service-{number}@gcp-sa-tpu.iam.gserviceaccount.com"'
                    yield on_project(host[1], self._agent_role, agent)
        if self.os_login_key:
            login = (
                '--member "${OS_LOGIN_MEMBER:?set it to serviceAccount:E-MAIL or user:E-MAIL, of ssh_user}"'
            )
            yield on_project(self.project, "roles/compute.osAdminLogin", login)
            yield f"{grant} {login} --role {act_as}"

    @property
    def secrets(self) -> tuple[str, ...]:
        return (self.os_login_key,) if self.os_login_key else ()

    @property
    def region(self) -> str:
        return self.zone.rpartition("-")[0]

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.reservation and self.billing != "reserved":
            raise ValueError('a reservation is used only with billing="reserved"; add that, or remove it')
        if self.connect_by == "external" and not self.external_ips:
            raise ValueError('connect_by="external" needs external_ips=True; change one of them')
        if self.os_login_key and self.ssh_user == "seatrial":
            raise ValueError("os_login_key needs ssh_user; give the user name in that OS Login profile")
        region = re.search(r"regions/([^/]+)/", self.subnetwork or "")
        if region and region[1] != self.region:
            raise ValueError(f"the subnetwork is in {region[1]}, and zone {self.zone} is not; correct one")
        return self

    def options_for(self, test: Test) -> VmOptions:
        return test.options.over(self.options) if isinstance(test.options, VmOptions) else self.options

    def _problems_on_any_vm(self, test: Test, kind: Literal["tpu", "gpu"], example: str) -> Iterator[str]:
        if test.options and not isinstance(test.options, VmOptions):
            yield f"{type(test.options).__name__} are for a cluster, and not for VMs; use VmOptions, or another target"
        if test.image:
            yield "a test on a VM runs in no container; remove image, and install what it needs in setup"
        if test.hardware is None:
            yield f"a test on {kind.upper()} VMs needs hardware; add accelerator=…, as in {example!r}"
        elif test.hardware.kind != kind:
            yield f"{test.accelerator} is not a {kind.upper()}; choose another target, or one like {example!r}"


class TpuVms(_Vms):
    """Cloud TPU VMs in one zone, asked for as queued resources. See docs/vms.md for each field."""

    kind: Literal["tpu_vms"] = "tpu_vms"

    _roles = ("roles/tpu.admin", "roles/compute.viewer")  # the second is for doctor's look at OS Login
    _agent_role = "roles/tpu.xpnAgent"

    def problems(self, test: Test) -> Iterator[str]:
        """Yield each reason why the test cannot run here, with its fix."""
        options = self.options_for(test)
        yield from self._problems_on_any_vm(test, "tpu", "v5p-8")
        if test.hardware and test.hardware.family in ("tpu7", "tpu7x"):
            yield f"the Cloud TPU API is frozen, and has no {test.hardware.family}; choose a GKE cluster"
        if not options.runtime_version:
            yield "a TPU VM needs a runtime; give the test or the target options=VmOptions(runtime_version=…)"
        for option in _OF_A_NEW_VM:
            if getattr(options, option):
                yield f"{option} is for GPU VMs; remove it from the options"


class GpuVms(_Vms):
    """Compute Engine VMs with GPUs, in one zone. See docs/vms.md for each field."""

    kind: Literal["gpu_vms"] = "gpu_vms"
    instance: Name | None = None  # an existing VM to use, in place of a new one for each test

    def id_for(self, test: Test) -> str:
        return test.id_by_gpu_type

    def provisioning_model(self, test: Test) -> str:
        """Return Compute Engine's word for the billing. A3 Ultra and later are reserved in a way of their own."""
        if self.billing == "reserved" and test.hardware and test.hardware.gpu_network == "rdma":
            return "RESERVATION_BOUND"
        return self.billing.upper() if self.billing in ("spot", "flex_start") else "STANDARD"

    def problems(self, test: Test) -> Iterator[str]:
        """Yield each reason why the test cannot run here, with its fix."""
        options = self.options_for(test)
        yield from self._problems_on_any_vm(test, "gpu", "l4-1")
        if self.provisioning_model(test) == "RESERVATION_BOUND" and not (self.reservation or self.instance):
            yield f"a reserved {test.accelerator} is bound to one reservation; give the target reservation=…"
        if test.replicas > 1:
            yield "a test on GPU VMs gets one VM; set replicas=1, or choose a GKE cluster"
        if options.runtime_version:
            yield "runtime_version is for TPU VMs; remove it from the options"
        if self.instance:
            for option in _OF_A_NEW_VM:
                if getattr(options, option):
                    yield f"{option} is for a new VM, and {self.instance!r} exists; remove it from the options"
            return
        if not options.boot_image:
            yield "a GPU VM needs a disk image; give the test or the target options=VmOptions(boot_image=…)"
        if (gpus := test.hardware) and not (gpus.machine_type or (gpus.label and options.machine_type)):
            yield f"Compute Engine has no machine of {gpus.name}; choose a whole node, or another target"
