"""Places where results are kept."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from seatrial.spec.base import Spec
from seatrial.spec.errors import BadInput


def dataset_name(name: str) -> str:
    """Validate a dataset's name. It goes into the text of queries, where BigQuery takes no parameter."""
    if not re.fullmatch(r"\w{1,500}", name, re.ASCII):
        raise BadInput(f"{name!r} is not a dataset's name; use letters, digits and _, without the project")
    return name


class SqliteHistory(Spec):
    kind: Literal["sqlite"] = "sqlite"
    path: str | None = None  # default: history.db under $SEATRIAL_HOME


class BigQueryHistory(Spec):
    kind: Literal["bigquery"] = "bigquery"
    project: str = Field(pattern=r"^([a-z0-9.-]+:)?[a-z][a-z0-9-]*$")
    dataset: Annotated[str, AfterValidator(dataset_name)]  # for suites that choose none
    prefix: str = Field(default="", pattern=r"^[A-Za-z0-9_]{0,100}$")  # of every dataset, a suite's too
    max_gib_billed: int | None = Field(default=None, ge=1)  # by one query; None means 100


Store = Annotated[SqliteHistory | BigQueryHistory, Field(discriminator="kind")]
