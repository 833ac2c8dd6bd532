"""Places where tests run."""

from typing import Literal

from seatrial.spec.base import Spec


class Local(Spec):
    """Processes on the machine that runs the flow. An image and an accelerator are only labels here."""

    kind: Literal["local"] = "local"


Target = Local
