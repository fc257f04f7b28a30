"""Reading a table of parameters as people save it. What a task's placeholders ask for tells which row is the header."""

from __future__ import annotations

import csv
import datetime
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dispatcher.config import reading
from dispatcher.config.checking import suggestion
from dispatcher.errors import ConfigError, MissingFileError
from dispatcher.helpers import log

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MOST_TITLE_ROWS = 100
_SEPARATORS = "\t,;|"  # A table of one column gets the first.
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(\.\d{3})*,\d+([eE][-+]?\d+)?")
_SUMMARY = re.compile(r"((grand )?total|sum|average):?", re.I)
_ERROR_CELL = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!)")

Cells = Sequence[str]


class Row(NamedTuple):
    number: int  # As a spreadsheet counts.
    values: dict[str, str]


class _Header(NamedTuple):
    fit: tuple[int, int, int]  # How many of its cells are asked for, are filled, and are there.
    number: int
    cells: Cells


class _Sheet(NamedTuple):
    rows: Iterable[Cells]
    text: str = ""  # If it is no workbook's.
    separator: str = ""


def split_sheet(source: str) -> tuple[str, str]:
    """`book.xlsx#Sheet` names one sheet."""
    found = re.fullmatch(rf"(.*(?:{'|'.join(map(re.escape, WORKBOOKS))}))#(.+)", source, re.I)
    return (found[1], found[2]) if found else (source, "")


def read(source: str, wanted: Mapping[str, bool]) -> list[Row]:
    """`wanted` has the names that may be columns, and says which must be. Those columns go by these spellings."""
    file, sheet_name = split_sheet(source)
    keys = {_key(name) for name in wanted}
    sheet = _workbook(file, sheet_name, keys) if file.lower().endswith(WORKBOOKS) else _text_table(file, keys)
    grid = [[cell.strip() for cell in row] for row in sheet.rows]
    if (header := _header_of(grid, keys)) is None:
        raise ConfigError(f"{source} is empty")
    columns = _columns(header.cells, wanted, f"{source}, row {header.number}")
    used, rows = {name: place for name, place in columns.items() if name in wanted}, []
    for number, cells in enumerate(grid[header.number :], header.number + 1):
        if not any(cells):
            continue
        if doubt := _doubt_about(cells, header.cells, used, sheet):
            raise ConfigError(f"{source}, row {number}: {doubt}")
        rows.append(Row(number, {name: cells[place] if place < len(cells) else "" for name, place in columns.items()}))
    if (
        len(rows) > 1
        and len(columns) > 1
        and _SUMMARY.fullmatch(word := next(filter(None, rows[-1].values.values()), ""))
    ):
        raise ConfigError(f"{source}, row {rows[-1].number}: {word!r} may sum up the others. Remove it, or move it up")
    if not rows:
        raise ConfigError(f"{source} has no rows below its header, which is row {header.number}")
    return rows


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold())


def _header_of(rows: Iterable[Cells], keys: set[str]) -> _Header | None:
    filled = ((number, row) for number, row in enumerate(rows, 1) if any(row))
    headers = (
        _Header((len(keys.intersection(map(_key, row))), sum(map(bool, row)), len(row)), number, row)
        for number, row in itertools.islice(filled, MOST_TITLE_ROWS)
    )
    return max(headers, key=lambda header: header.fit[:2], default=None)


def _fit(rows: Iterable[Cells], keys: set[str]) -> tuple[int, int, int]:
    header = _header_of(rows, keys)
    return header.fit if header else (0, 0, 0)


def _columns(header: Cells, wanted: Mapping[str, bool], where: str) -> dict[str, int]:
    """The place of each, by its name."""
    names = {place: re.sub(r"\W+", "_", cell).strip("_") or cell for place, cell in enumerate(header) if cell}
    asked = {}
    for name, is_required in wanted.items():
        alike = [place for place in names if _key(header[place]) == _key(name)]
        places = [place for place in alike if names[place] == name] or [
            place for place in alike if names[place] not in wanted
        ]
        if len(places) > 1:
            raise ConfigError(f"{where}: {{{name}}} fits {len(places)} columns. Give each a name of its own")
        if places:
            asked[name] = places[0]
        elif is_required:
            raise ConfigError(
                f"{where}: there is no column {name!r}{suggestion(name, names.values())}; "
                f"there are {log.some(list(names.values()), 20)}"
            )
    others = {name: place for place, name in names.items() if place not in asked.values() and name not in asked}
    return dict(sorted({**others, **asked}.items(), key=lambda item: item[1]))


def _doubt_about(cells: Cells, header: Cells, used: Mapping[str, int], sheet: _Sheet) -> str:
    if any(cells[len(header) :]):
        return f"it has more cells than the header. Put a value that holds {sheet.separator!r} in double quotes"
    if len(header) > 1 and cells == header:
        return "it repeats the header. Remove it"
    if sheet.text and cells[0].startswith("#") and f'"{cells[0]}' not in sheet.text:
        return f"it may be a comment. Remove it, or if {cells[0]!r} is a value, put that in double quotes"
    empty = [name for name, place in used.items() if place >= len(cells) or not cells[place]]
    is_a_note = len(empty) == len(used) or sum(map(bool, cells)) == 1 < sum(map(bool, header)) - 1
    if empty and (is_a_note or max(used.values()) >= len(cells)):
        return f"it has no value for {log.some(empty)}. Fill that in, or remove the row if it is a note"
    if empty and not sheet.text:
        return f"it has no value for {log.some(empty)}, as below a merged cell or for a formula that was never computed"
    for name, value in ((name, cells[place]) for name, place in used.items()):
        if _ERROR_CELL.fullmatch(value):
            return f"{name} is {value}, which a formula has left. Mend that"
        if sheet.separator not in ("", ",") and _DECIMAL_COMMA.fullmatch(value) and f'"{value}"' not in sheet.text:
            return (
                f"{name} is {value}, which may be a number with a decimal comma, and would reach the command as it is. "
                "Write it with a point or save the table as a workbook. If the comma is meant, put it in double quotes"
            )
    return ""


def _text_table(file: str, keys: set[str]) -> _Sheet:
    text = reading.read_text(file)

    def rows(separator: str, strict: bool = False) -> Iterator[Cells]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
        last_good = 0
        try:
            for row in reader:
                yield row
                last_good = reader.line_num
        except csv.Error as error:
            raise ConfigError(f"{file}, line {last_good + 1}: {error}. Is a double quote missing?") from None

    separator = max(_SEPARATORS, key=lambda each: _fit(rows(each), keys))
    return _Sheet(rows(separator, strict=True), text, separator)


def _workbook(file: str, sheet_name: str, keys: set[str]) -> _Sheet:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    if not os.path.exists(path := os.path.expanduser(file)):
        raise MissingFileError(f"{file} does not exist")
    reading.files_read.add(os.path.realpath(path))
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
            if sheet_name and sheet_name not in book.sheet_names:
                raise ConfigError(f"{file} has no sheet {sheet_name!r}; it has {log.some(book.sheet_names, 20)}")
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False, preserve_errors=True
                )
                for name in ([sheet_name] if sheet_name else names)
            }
    except (CalamineError, OSError) as error:
        raise ConfigError(f"{file} cannot be read as a workbook: {error}") from None
    texts = {name: [list(map(_as_text, row)) for row in rows] for name, rows in sheets.items()}
    fits = {name: fit[0] for name, rows in texts.items() if any(fit := _fit(rows, keys))}
    best = [name for name, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        raise ConfigError(f"{file}: the sheets {log.some(best)} fit equally well. Name one, as in {file}#{best[0]}")
    return _Sheet(texts[best[0]] if best else [])


def _as_text(cell: object) -> str:
    """As a spreadsheet shows a cell that has no format of its own."""
    match cell:
        case bool():
            return str(cell).upper()
        case float():
            return f"{cell:.15g}"
        case datetime.timedelta():
            minutes, seconds = divmod(round(cell.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(getattr(cell, "value", cell))  # An error has one.
