"""Read tables whose cells are separated by commas, semicolons or tabs."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from seatrial import storage
from seatrial.metrics.files import TEXT_BYTES, LineSplitter, Parser, Tail
from seatrial.metrics.points import Malformed, PointTable, quote
from seatrial.metrics.rows import NAMING_KEYS, Rows, require_step, to_label, to_number

# Lightning rewrites its table when a column is added, so a table is read whole each time, up to this size.
MAX_CSV_BYTES = 4 << 20
_ALWAYS_TEXT = NAMING_KEYS - {"metric"}
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(["null", "none", "na", "n/a", "#n/a", "<na>", "-"])
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(?!\d))")
# A number, by its decimal mark. The other mark may group its thousands.
_WITH_MARK = {
    ".": re.compile(r"[-+]?(?=\.?\d)(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d*)?(?:[eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(?=,?\d)(?:[1-9]\d{0,2}(?:\.\d{3})+|\d*)(?:,\d*)?(?:[eE][-+]?\d+)?"),
}


class CsvParser(Parser):
    def __init__(self, step: str | None) -> None:
        super().__init__()
        self._step = step

    def read(self, url: str, chunks: Iterable[bytes], final: bool) -> None:
        if final or storage.size(url) <= MAX_CSV_BYTES:
            self.table, self.skipped = _read(url, self._step, not final)


def _read(url: str, step: str | None, growing: bool) -> tuple[PointTable, dict[str, str]]:
    """Return a table's series, and why each other column is not a metric.

    `growing` leaves out a last line that has not ended, and takes no empty cell for a `null`.
    """
    file, rows = _File(url, growing), Rows(step)
    try:
        mark, numeric, stopped = file.survey()
        for cells in file.rows():
            row = {
                name: _parse(cell, mark, file.delimiter) if name in numeric else cell
                for name, cell in cells.items()
            }
            if text := next((name for name in numeric if isinstance(row.get(name), str)), None):
                raise Malformed(
                    f"{quote(text)} is {quote(row[text])}, and a number in other rows; correct it"
                )
            names = rows.pop_names(row)
            # In a table of results, a model whose cell is empty must not pass on the others' values.
            is_result = names and not growing and not rows.has_step_in(row)
            nulls = numeric if is_result else [name for name, line in stopped.items() if file.line > line]
            rows.add(dict.fromkeys(nulls) | row, names)
    except (Malformed, csv.Error) as error:
        raise Malformed(str(error) if url in str(error) else f"{url}, line {file.line}: {error}") from None
    require_step(step, url, [rows])
    return rows.finish(), rows.skipped


class _File:
    """A table whose first row is its header. It is read twice, and never held in memory."""

    def __init__(self, url: str, growing: bool) -> None:
        self._url, self._growing = url, growing
        self.delimiter = ","
        self.line = 0

    def survey(self) -> tuple[str, dict[str, None], dict[str, int]]:
        """Return the decimal mark if known, the columns of numbers, and the last line of those that stop.

        An empty cell is no value, as Lightning means it. But pandas writes NaN so, which shows as a column
        that is filled in every row and then in none, while no new column takes over.
        """
        mark = ""
        filled: Counter[str] = Counter()
        texts: Counter[str] = Counter()
        last: dict[str, tuple[int, int]] = {}  # each column's last filled row, and its line
        count = newest = 0
        for count, cells in enumerate(self.rows(), 1):
            for name, cell in cells.items():
                if not mark and len(marks := _marks_of(_plain(cell))) == 1:
                    mark = marks[0]
                texts[name] += _is_text(cell)
                newest = newest if name in last else count
                filled[name] += 1
                last[name] = count, self.line
        numeric = dict.fromkeys(
            name for name in filled if 2 * texts[name] <= filled[name] and name.lower() not in _ALWAYS_TEXT
        )
        stopped = {
            name: line
            for name, (row, line) in last.items()
            if name in numeric and max(2, newest) <= row == filled[name] < count
        }
        return mark or ("" if self.delimiter == ";" else "."), numeric, {} if self._growing else stopped

    def rows(self) -> Iterator[dict[str, str]]:
        """Yield each row's filled cells, by column."""
        lines = self._lines()
        first = next((line for line in lines if line.strip(" \t\n,;") and not _is_comment(line)), None)
        if first is None:
            return
        unquoted = re.sub(r'"[^"]*"', "", first)
        self.delimiter = max(
            ",;\t", key=lambda mark: (bool(mark in unquoted and mark != ","), unquoted.count(mark))
        )
        dialect: dict[str, Any] = {"delimiter": self.delimiter, "skipinitialspace": True}
        header = _header(next(csv.reader([first], **dialect)))
        for written in csv.reader(lines, strict=True, **dialect):
            cells = [cell.strip() for cell in written]
            if not any(cell.strip("-") for cell in cells) or (
                _is_comment(cells[0]) and len(cells) < len(header)
            ):
                continue
            if (
                to_label(cells[0].lstrip("\ufeff")) == header[0]
                and list(map(to_label, cells[1:])) == header[1:]
            ):
                continue  # a restart appended the header again
            if any(cells[len(header) :]) or any(header[len(cells) :]):
                named = sum(map(bool, header))
                raise Malformed(
                    f"it has {len(cells)} cells and the header has {named}; "
                    "the header must be the first row, and every row must be whole"
                )
            row = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
            # pandas leaves the first column, its index, without a name.
            if row.pop("", None) and any(c for n, c in zip(header[1:], cells[1:], strict=False) if not n):
                raise Malformed("a column with values has no name; the header must be the first row")
            yield row

    def _lines(self) -> Iterator[str]:
        splitter = LineSplitter(self._url)
        for chunk in Tail(self._url).chunks(TEXT_BYTES):
            for self.line, text in splitter.feed(chunk):
                yield f"{text}\n"
        if not self._growing:
            for self.line, text in splitter.feed(b"", final=True):
                yield text


def _is_comment(line: str) -> bool:
    return line.startswith(("# ", "sep=")) or line.strip() == "#"


def _header(cells: list[str]) -> list[str]:
    names = [to_label(cell) for cell in cells]
    if all(to_number(name) is not None for name in names if name):
        raise Malformed("the first row holds only numbers; add a header that names the columns")
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise Malformed(f"the column {quote(twice[0])} comes twice; rename one")
    return names


def _plain(cell: str) -> str:
    return _SPACED_THOUSANDS.sub("", cell.replace("\u2212", "-").removesuffix("%").rstrip())


def _marks_of(text: str) -> list[str]:
    return [mark for mark, shape in _WITH_MARK.items() if shape.fullmatch(text)]


def _is_text(cell: str) -> bool:
    return to_number(cell) is None and cell.lower() not in _WORDS and not _marks_of(_plain(cell))


def _parse(cell: str, mark: str, delimiter: str) -> float | str | None:
    """Return a cell's number, None for a null, or else its text."""
    if (mark == "." or "." not in cell) and (number := to_number(cell)) is not None:
        return number
    text = _plain(cell)
    if not (marks := _marks_of(text)):
        return _WORDS.get(cell.lower(), cell) if (number := to_number(text)) is None else number
    # Only semicolons show a locale with decimal commas. Otherwise "2,4" may be a list, beside a loss of 1.234.
    if mark == "," and delimiter != ";" and "." in text and len(marks) > 1:
        mark = ""
    if mark not in marks and re.search(r"[.,]", text):
        why = f"other numbers have the decimal mark {mark!r}" if mark else "it can be read in two ways"
        raise Malformed(f"{quote(cell)} is not read, as {why}; write every number like 1234.5")
    return float(text.replace(".", "").replace(",", ".") if mark == "," else text.replace(",", ""))
