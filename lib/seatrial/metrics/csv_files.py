"""Read tables whose cells are separated by commas, semicolons or tabs."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from seatrial import storage
from seatrial.metrics.files import TEXT_BYTES, Malformed, NumberedLines, Parser, Tail, quote
from seatrial.metrics.rows import NAMING_KEYS, Rows, require_keys, to_label, to_number

# Lightning rewrites its table when a column is added, so a table is read whole each time, up to this size.
MAX_CSV_BYTES = 4 << 20
_ALWAYS_TEXT = NAMING_KEYS - {"metric"}
_WORDS = {"true": True, "false": False} | dict.fromkeys(["null", "none", "na", "n/a", "#n/a", "<na>", "-"])
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(?!\d))")
# A number, by its decimal mark. The other mark may group its thousands.
_WITH_MARK = {
    ".": re.compile(r"[-+]?(?=\.?\d)(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d*)?(?:[eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?(?=,?\d)(?:[1-9]\d{0,2}(?:\.\d{3})+|\d*)(?:,\d*)?(?:[eE][-+]?\d+)?"),
}


class CsvParser(Parser):
    def __init__(self, step: str | None, by: Sequence[str] | None) -> None:
        super().__init__()
        self._step, self._by = step, by

    def read(self, url: str, chunks: Iterable[bytes], final: bool) -> None:
        """Read the table whole. While it grows, its unended last line is left out, and no gap is a `null`."""
        if not final and storage.size(url) > MAX_CSV_BYTES:
            return
        file, rows = _CsvFile(url, not final), Rows(self._step, self._by)
        try:
            mark, numeric, stopped = file.survey(self._by or ())
            has_step = rows.has_step_in(file.header)
            for cells in file.rows():
                row = {n: _parse(c, mark, file.delimiter) if n in numeric else c for n, c in cells.items()}
                if text := next((name for name in numeric if isinstance(row.get(name), str)), None):
                    raise Malformed(
                        f"{quote(text)} is {quote(row[text])}, and a number in other rows; correct it"
                    )
                # pandas writes NaN as an empty cell, and a row of them as an empty row.
                nulls = [name for name, line in stopped.items() if file.line > line] if has_step else numeric
                if row or (not has_step and numeric.keys() >= set(filter(None, file.header))):
                    rows.add(dict.fromkeys(nulls if final else ()) | row)
            self.table, self.skipped = rows.finish(not final), rows.skipped
            self.columns = file.header
        except (Malformed, csv.Error) as error:
            why = str(error) if url in str(error) else f"{url}, line {file.line}: {error}"
            raise Malformed(why) from None
        require_keys(self._step, self._by, url, [rows])


class _CsvFile:
    """A table whose first row is its header. It is read twice, and never held in memory."""

    def __init__(self, url: str, growing: bool) -> None:
        self._url, self._growing = url, growing
        self.delimiter = ","
        self.header: list[str] = []
        self.line = 0

    def survey(self, by: Sequence[str]) -> tuple[str, dict[str, None], dict[str, int]]:
        """Return the decimal mark if known, the columns of numbers, and the last line of those that stop.

        Beside a step, a gap is no value, as Lightning and Keras mean it. But pandas writes NaN so, which
        shows as a column that is filled in every row and then in none, while no new column takes over.
        """
        mark = ""
        filled: Counter[str] = Counter()
        texts: Counter[str] = Counter()
        last: dict[str, tuple[int, int]] = {}  # each column's last filled row, and its line
        count = newest = 0
        for count, cells in enumerate(filter(None, self.rows()), 1):
            for name, cell in cells.items():
                if not mark and len(marks := _marks_of(_plain(cell))) == 1:
                    mark = marks[0]
                texts[name] += _is_text(cell)
                newest = newest if name in last else count
                filled[name] += 1
                last[name] = count, self.line
        numeric = dict.fromkeys(
            name
            for name in filled
            if 2 * texts[name] <= filled[name] and name.lower() not in _ALWAYS_TEXT and name not in by
        )
        stopped = {
            name: line
            for name, (row, line) in last.items()
            if name in numeric and newest <= row == filled[name] < count
        }
        return mark or ("" if self.delimiter == ";" else "."), numeric, stopped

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
        header = self.header = _header(next(csv.reader([first], **dialect)))
        for written in csv.reader(lines, strict=True, **dialect):
            cells = [cell.strip() for cell in written]
            is_rule = len(cells) > 1 and all(cell and not cell.strip("-") for cell in cells)
            if not cells or is_rule or (_is_comment(cells[0]) and len(cells) < len(header)):
                continue
            if not any(cells):
                yield from [{}] * (len(cells) == len(header))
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
            row = {name: cell for name, cell in zip(header, cells, strict=False) if cell not in ("", "NA")}
            # pandas leaves the first column, its index, without a name.
            if row.pop("", None) and any(c for n, c in zip(header[1:], cells[1:], strict=False) if not n):
                raise Malformed("a column with values has no name; the header must be the first row")
            yield {"index": cells[0]} | row if not header[0] and cells[0] and _is_text(cells[0]) else row

    def _lines(self) -> Iterator[str]:
        splitter = NumberedLines(self._url)
        for chunk in Tail(self._url).chunks(TEXT_BYTES):
            for self.line, text in splitter.feed(chunk):
                yield f"{text}\n"
        if not self._growing:
            for self.line, text in splitter.feed(b"", final=True):
                yield text


def _is_comment(line: str) -> bool:
    return line.startswith(("# ", "#{", "sep=")) or line.strip() == "#"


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
