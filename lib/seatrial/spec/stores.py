"""Places where results are kept."""

from typing import Literal

from seatrial.spec.base import Spec


class SqliteHistory(Spec):
    kind: Literal["sqlite"] = "sqlite"
    path: str | None = None  # default: history.db under $SEATRIAL_HOME


Store = SqliteHistory
