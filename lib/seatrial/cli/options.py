"""Flags that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from seatrial.spec.errors import BadInput

Suite = Annotated[str, Parameter(help="A suite's name under ./flows, or a .py file.")]
Suites = Annotated[
    str | None, Parameter(help="A suite's name under ./flows, or a .py file. Default: all under ./flows.")
]
Test = Annotated[str, Parameter(help="A test's id, or a glob that matches one.")]
SuiteOfTest = Annotated[str | None, Parameter(help="Its suite's name, if several suites have this id.")]
Only = Annotated[
    Sequence[str], Parameter(name="-k", help="Only tests whose id matches this glob. Repeat it for more.")
]
Assignments = Annotated[
    Sequence[str], Parameter(name="-p", help="NAME=VALUE: date, image, or a parameter of the suite.")
]
SiteRef = Annotated[
    str | None,
    Parameter(help="A .py file or a saved block's name. Default: $SEATRIAL_SITE, else the embedded site."),
]
Markdown = Annotated[Path | None, Parameter(help="Also write a summary to this file, as Markdown.")]
Json = Annotated[bool, Parameter(help="Write one JSON document, and nothing else, to standard output.")]


def parameters(only: Sequence[str], assignments: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {"only": list(only)} if only else {}
    problems = []
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not (name and equals):
            problems.append(f"-p {assignment!r} sets nothing; write -p NAME=VALUE")
        elif name == "only":
            values.setdefault("only", []).append(value)
        elif name == "site":
            problems.append(f"-p cannot set the site; write --site {value}")
        elif name in values:
            problems.append(f"-p {name} is given twice; keep one")
        else:
            values[name] = value
    if problems:
        raise BadInput(*problems)
    return values
