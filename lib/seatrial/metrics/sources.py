"""Seatrial's sources of metrics, and the scan that reads them. Their calls block: make them in a thread."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SerializerFunctionWrapHandler, field_validator, model_serializer

from seatrial import storage
from seatrial.metrics.csv_files import CsvParser
from seatrial.metrics.files import (
    Malformed,
    Parser,
    Points,
    PointTable,
    Tail,
    as_step,
    find_files,
    is_gzipped,
    quote,
    series_of,
    short_names,
)
from seatrial.metrics.json_files import JsonLinesParser, JsonParser
from seatrial.metrics.junit import JUnitParser, describe_failure
from seatrial.metrics.logs import LogParser
from seatrial.spec.base import Listed, Regex, given
from seatrial.spec.functions import Function, name_of
from seatrial.spec.series import NULL, Evidence, Reading, Series, Stream
from seatrial.spec.sources import Glob, Source

_MAXTEXT_PART = re.compile(r"metrics_step_\d+_to_step_\d+\.txt(\.gz)?$")


class _Parsed(Source):
    """A source whose files, or whose logs if it has no path, are read by a `Parser` for each writer."""

    is_bounded = True
    _suffixes: ClassVar[tuple[str, ...]] = ()  # of the files that it reads in a folder
    _absent: ClassVar[str] = "no such file"
    _placeholders: ClassVar[dict[str, Any]] = {"path": "."}

    def read(self, evidence: Evidence) -> Reading:
        """Bad data becomes the reading's `problem`, and errors of storage are raised."""
        scan = Scan(self, evidence)
        try:
            scan.advance(evidence.logs)
            tables = {writer: parser.finish() for writer, parser in scan.parsers.items()}
            metrics = {metric for table in tables.values() for metric, _ in table}
            series = self.series_of(tables, scan.parsers)
            skipped = {name: why for each in scan.parsers.values() for name, why in each.skipped.items()}
            skipped |= dict.fromkeys(metrics - {each.metric for each in series}, "null in every row")
            found: dict[str, Any] = {"looked_in": scan.looked_in} | self._remarks(
                scan.looked_in, scan.parsers
            )
            return Reading(self, series=series, skipped=skipped, **found)
        except Malformed as error:
            return Reading(self, scan.looked_in, problem=str(error))

    def follow(self, evidence: Evidence, metrics: Collection[str]) -> "Scan":
        return Scan(self, evidence, metrics)

    @classmethod
    def knows(cls, url: str) -> bool:
        """Return whether a file's name shows that a source of this class reads it."""
        return url.lower().removesuffix(".gz").endswith(cls._suffixes)

    def takes(self, url: str, pattern: str) -> bool:
        """Return whether it reads this file. A folder also holds logs and checkpoints."""
        name, wanted = posixpath.basename(url), posixpath.basename(pattern)
        return self.knows(url) or fnmatchcase(name, wanted) or fnmatchcase(name, f"{wanted}.gz")

    def locate(self, evidence: Evidence) -> tuple[str, list[storage.File]]:
        """Return where it looks, in words, and its files."""
        if self.path:
            return find_files(self.path, evidence.output, evidence.since, self.takes, self._absent)
        hosts = list(evidence.logs)
        shown = ", ".join(hosts[:3]) + (f" and {len(hosts) - 3} more" if len(hosts) > 3 else "")
        return f"the log of {shown or 'no host'}", []

    def parser(self) -> Parser:
        raise NotImplementedError

    def writer_of(self, url: str) -> str:
        """Return a name for whatever wrote a file."""
        return url

    def series_of(self, tables: Mapping[str, PointTable], parsers: Mapping[str, Any]) -> list[Series]:
        names = short_names(tables)
        return series_of({names[writer]: table for writer, table in tables.items()}, "file")

    def _remarks(self, looked_in: str, parsers: Mapping[str, Any]) -> dict[str, Any]:
        """Return the other fields of its reading."""
        return {}


class Scan:
    """Reads a source to its end or, given `metrics`, again and again as it grows, keeping only their values."""

    def __init__(self, source: _Parsed, evidence: Evidence, metrics: Collection[str] | None = None) -> None:
        self._source, self._evidence, self._metrics = source, evidence, metrics
        self._streams: dict[str, Stream] = {}
        self._read: dict[str, storage.File] = {}  # as each was listed when it was last read to its end
        self._last_part: dict[str, str] = {}
        self.parsers: dict[str, Parser] = {}  # by writer
        self.looked_in = ""
        self.closed = False  # ends a long read, from another thread

    def advance(self, logs: Mapping[str, str]) -> bool:
        """Read what is new, and return whether there may be any. After Malformed, do not call this again."""
        source, final = self._source, self._metrics is None
        self.looked_in, files = source.locate(self._evidence)
        for host, url in () if source.path else logs.items():
            if host not in self.parsers or url not in self._streams:  # a host that was replaced
                self.parsers[host] = source.parser()
            with suppress(FileNotFoundError) if final else nullcontext():  # the host printed nothing
                self.parsers[host].read(url, self._chunks(url, self.parsers[host]), final)
        changed = [f for f in files if final or (self._read.get(f.url) != f and not is_gzipped(f.url))]
        for file in changed:
            writer = source.writer_of(file.url)
            if file.url < self._last_part.get(writer, ""):
                raise Malformed(f"{file.url} was written after a later part")
            self._last_part[writer] = file.url
            parser = self.parsers.setdefault(writer, source.parser())
            parser.read(file.url, self._chunks(file.url, parser), final)
            self._read[file.url] = file
        return bool(changed if source.path else logs)

    def series(self, metric: str, skip_first: int) -> list[Series]:
        """Return a metric's series, named as the final reading would name them, less their first values.

        Each event file loses its own first values: files that now follow one another may yet turn out to be
        separate writers.
        """

        def cut(table: PointTable) -> PointTable:
            return PointTable(
                (key, Points(p.steps[skip_first:], p.values[skip_first:]) if key[0] == metric else Points())
                for key, p in table.items()
            )

        tables = {writer: cut(parser.finish(growing=True)) for writer, parser in self.parsers.items()}
        return [series for series in self._source.series_of(tables, self.parsers) if series.metric == metric]

    def _chunks(self, url: str, parser: Parser) -> Iterator[bytes]:
        if url not in self._streams:
            self._streams[url] = (Tail if self._source.path else self._evidence.open_log or Tail)(url)
        for chunk in self._streams[url].chunks(parser.chunk_bytes):
            if self.closed:
                raise InterruptedError
            yield chunk
            for (metric, _), points in () if self._metrics is None else parser.table.items():
                if metric not in (self._metrics or ()):
                    del points.steps[:], points.values[:]


class TensorBoard(_Parsed):
    """Metrics in TensorBoard's event files."""

    kind: Literal["tensorboard"] = "tensorboard"
    path: Glob

    _absent = "no event file"

    def __init__(self, path: str | None = None, **fields: Any) -> None:
        super().__init__(**given(path=path) | fields)

    @classmethod
    def knows(cls, url: str) -> bool:
        return "tfevents" in posixpath.basename(url) and not url.endswith(".profile-empty")

    def takes(self, url: str, pattern: str) -> bool:
        return self.knows(url)

    def parser(self) -> Parser:
        from seatrial.metrics.events import EventFile  # tensorboardX is slow to import

        return EventFile()

    def series_of(self, tables: Mapping[str, PointTable], parsers: Mapping[str, Any]) -> list[Series]:
        """Return the series of event files, by run. This empties the tables."""
        from seatrial.metrics.events import writers

        runs: dict[str, dict[str, PointTable]] = defaultdict(dict)
        for url, table in tables.items():
            runs[posixpath.dirname(url)][url] = table
        joined = {
            u or at: table for at, run in runs.items() for u, table in writers(run, parsers).items() if table
        }
        names = short_names(joined)
        return series_of({names[writer]: table for writer, table in joined.items()}, "run")

    def _remarks(self, looked_in: str, parsers: Mapping[str, Any]) -> dict[str, Any]:
        cut_off = [posixpath.basename(url) for url, file in parsers.items() if file.cut_off]
        return {
            "looked_in": looked_in + "".join(f" (the last record of {name} is cut off)" for name in cut_off),
            "texts": {tag: text for file in parsers.values() for tag, text in file.texts.items()},
        }


class _RowSource(_Parsed):
    path: Glob
    step: str | None = Field(default=None, min_length=1)  # the key that holds the step
    by: Annotated[tuple[str, ...], Listed] | None = None  # the keys that tell rows apart

    def _remarks(self, looked_in: str, parsers: Mapping[str, Any]) -> dict[str, Any]:
        names = short_names(parsers) if len(parsers) > 1 else {}
        return {"files": {name: parsers[url].row_keys() for url, name in names.items()}}


class JsonLines(_RowSource):
    """Metrics in files with one JSON object a line: flat, nested, or xlml's `metrics` and `dimensions`."""

    kind: Literal["jsonlines"] = "jsonlines"

    _suffixes = (".jsonl", ".ndjson")

    def __init__(self, path: str | None = None, **fields: Any) -> None:
        super().__init__(**given(path=path) | fields)

    @classmethod
    def knows(cls, url: str) -> bool:
        return super().knows(url) or bool(_MAXTEXT_PART.search(url))

    def parser(self) -> Parser:
        return JsonLinesParser(self.step, self.by)

    def writer_of(self, url: str) -> str:
        return _joined_parts(url)


class Json(_RowSource):
    """Metrics in JSON documents, such as `trainer_state.json` or pytest-benchmark's results."""

    kind: Literal["json"] = "json"

    _suffixes = (".json",)

    def __init__(self, path: str | None = None, **fields: Any) -> None:
        super().__init__(**given(path=path) | fields)

    def parser(self) -> Parser:
        return JsonParser(self.step, self.by)


class Csv(_RowSource):
    """Metrics in tables with a header, separated by commas, semicolons or tabs."""

    kind: Literal["csv"] = "csv"

    _suffixes = (".csv", ".tsv")

    def __init__(self, path: str | None = None, **fields: Any) -> None:
        super().__init__(**given(path=path) | fields)

    def parser(self) -> Parser:
        return CsvParser(self.step, self.by)


class JUnit(_Parsed):
    """JUnit XML reports. The test fails if a case failed, or if none passed."""

    kind: Literal["junit"] = "junit"
    path: Glob
    # Thousands of cases' times would swell the history.
    include: Annotated[tuple[str, ...], Listed] = ("testsuite/*",)

    _suffixes = (".xml",)

    def __init__(self, path: str | None = None, **fields: Any) -> None:
        super().__init__(**given(path=path) | fields)

    def parser(self) -> Parser:
        return JUnitParser()

    def _remarks(self, looked_in: str, parsers: Mapping[str, Any]) -> dict[str, Any]:
        return {"failure": describe_failure(list(parsers.values()))}


class LogPattern(_Parsed):
    """Metrics that a regular expression finds. Each named group is a metric, and `step` is the step.

    With a `path` it searches those files, in place of the test's logs.
    """

    kind: Literal["log"] = "log"
    regex: Regex

    _suffixes = (".log", ".txt", ".out")
    _placeholders: ClassVar[dict[str, Any]] = {"regex": "(?P<value>)"}

    def __init__(self, regex: str | re.Pattern[str] | None = None, **fields: Any) -> None:
        super().__init__(**given(regex=regex) | fields)

    @field_validator("regex")
    @classmethod
    def _names_a_metric(cls, regex: str) -> str:
        if not re.compile(regex).groupindex.keys() - {"step"}:
            raise ValueError(r"it has no named group, so it yields no metric; write one like (?P<loss>\S+)")
        return regex

    @model_serializer(mode="wrap")
    def _with_path_last(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return dict(
            sorted(dump(self).items(), key=lambda field: field[0] == "path")
        )  # as in stored fingerprints

    def locate(self, evidence: Evidence) -> tuple[str, list[storage.File]]:
        looked_in, files = super().locate(evidence)
        return f"{looked_in}, for the pattern {self.regex}", files

    def parser(self) -> Parser:
        return LogParser(self.regex)

    def writer_of(self, url: str) -> str:
        return _joined_parts(url)

    def series_of(self, tables: Mapping[str, PointTable], parsers: Mapping[str, Any]) -> list[Series]:
        return super().series_of(tables, parsers) if self.path else series_of(tables, "log")

    def _remarks(self, looked_in: str, parsers: Mapping[str, Any]) -> dict[str, Any]:
        if not (lines := [parser.doubtful_line for parser in parsers.values() if parser.doubts]):
            return {}
        count = sum(parser.doubts for parser in parsers.values())
        return {
            "doubt": f"{count} line{'s' * (count > 1)} of the log nearly fit{'s' * (count == 1)} the pattern "
            f"(to read such lines write \\S+ for the number, and to leave them out add more text): {lines[0]}",
            "otherwise": self.series_of({name: each.otherwise() for name, each in parsers.items()}, parsers),
        }


class SourceFunction(Function, Source):
    """A function of the user's in a test's `metrics`."""

    def read(self, evidence: Evidence) -> Any:
        return self.called(evidence)


def read(source: Source, evidence: Evidence) -> Reading:
    """Read any source, with evidence of its own."""
    if isinstance(found := source.read(evidence if source.is_bounded else evidence.copy()), Reading):
        return found
    if not isinstance(found, Mapping):
        raise Malformed(f"it returned {quote(found)}; return {{name: number}} or {{name: [(step, value)]}}")
    table = PointTable()
    for metric, values in found.items():
        try:
            is_curve = (
                isinstance(values, Iterable)
                and not isinstance(values, str)
                and getattr(values, "ndim", 1) > 0
            )
            for step, value in values if is_curve else [(0, values)]:
                table.add(str(metric), as_step(step), NULL if value is None else float(value))
        except (TypeError, ValueError):
            raise Malformed(
                f"{metric} is {quote(values)}; give a number, or a list of (step, value)"
            ) from None
    return Reading(source, name_of(source), series_of({"": table}, ""))


def _joined_parts(url: str) -> str:
    """Return one name for all the parts that MaxText uploads."""
    return _MAXTEXT_PART.sub("metrics_step_*.txt", url).removesuffix(".gz")
