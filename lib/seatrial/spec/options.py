"""What only one kind of target knows about a test."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from seatrial.spec.base import Spec


def _shaped(pattern: str, fix: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:80]!r} is not valid; {fix}")
        return text

    return AfterValidator(check)


_NAME_FIX = "use up to 63 small letters, digits, - and ., with a letter or digit at each end"
KubernetesName = Annotated[str, _shaped(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", _NAME_FIX)]
GoogleName = Annotated[
    str, _shaped(r"[a-z]([a-z0-9.:-]{0,98}[a-z0-9])?", "give the bare id: small letters, digits and -")
]
Topology = Annotated[str, _shaped(r"[1-9]\d{0,3}(x[1-9]\d{0,3}){1,2}", "write it as in '4x8' or '4x4x8'")]
Folder = Annotated[str, _shaped(r"(/\w[\w.-]*)*", "give an absolute path, as in '/local'")]


class GkeOptions(Spec):
    """See docs/gke.md. None stands for "not set here", so that it survives being stored."""

    kind: Literal["gke"] = "gke"
    topology: Topology | None = None
    priority: KubernetesName | None = None
    max_restarts: int | None = Field(default=None, ge=0, le=100)
    ramdisk: Folder | None = None  # "" turns off a target's default
    pathways: bool | None = None

    def over(self, defaults: Self) -> Self:
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


Options = GkeOptions
