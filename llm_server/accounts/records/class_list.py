"""Reads whom to make keys for: a plain list of names, or a table as a spreadsheet saves it.

Every row becomes a live key, so whatever could be read in two ways is refused, with its line and the fix.
"""

import csv
import difflib
import io
import re
from typing import NamedTuple

from llm_server.accounts.records.cells import TERM_COLUMNS, read_terms
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.validation import changed_terms, check_name
from llm_server.protocol.errors import ApiError
from llm_server.protocol.jsonio import Json

DELIMITERS = ",;\t"
EMAIL_HEADINGS = ("email", "e_mail", "email_address", "e_mail_address")
MOST_TITLE_ROWS = 10
MOST_LINES = 100_000
_HEADING_WORDS = re.compile(
    r"(user|student|full|login)?[ _]?(names?|id)|e-?mails|students?|users?|logins?", re.IGNORECASE
)
_FOOTER = re.compile(r"(grand |sub)?totals?:?|sum:?|#.*", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


class ClassList(NamedTuple):
    keys: list[tuple[str, Json]]  # names, each with the terms that its row sets
    warnings: list[str]


def read_class_list(text: str) -> ClassList:
    """Raises ApiError."""
    text = text.removeprefix("\ufeff").replace("\N{NO-BREAK SPACE}", " ")
    if text.count("\n") + text.count("\r") > 2 * MOST_LINES:
        raise ApiError(400, f"The list has over {MOST_LINES} lines.", "invalid_value", param="class_list")
    tables = {delimiter: _rows(text, delimiter) for delimiter in DELIMITERS}
    headers = {delimiter: at for delimiter, rows in tables.items() if (at := _find_header(rows)) is not None}
    if not headers:
        return _plain_list(text, tables)
    delimiter = max(headers, key=lambda delimiter: len(tables[delimiter][headers[delimiter]].cells))
    rows, at = tables[delimiter], headers[delimiter]
    if len(rows[at].cells) == 1:
        if at and not any(" " in row.cells[0] or "=" in row.cells[0] for row in rows[:at]):
            raise _mistake(rows[at].line, "could be a header or a name. Move it to the top, or remove it")
        found = _one_column(text, tables, after=rows[at].line)
    else:
        found = _table(rows[at], rows[at + 1 :], delimiter)
    if not found.keys:
        raise _mistake(rows[at].line, "is a header, and no row follows it")
    if at:
        found.warnings.append(f"What stands above the header in line {rows[at].line} was taken for a title.")
    return found


def _rows(text: str, delimiter: str) -> list[Row]:
    """Without the empty ones."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in in_slices(reader):
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(Row(line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        raise _mistake(line, f"cannot be read ({error}). Save the list as CSV") from None
    return rows


def _heading(cell: str) -> str:
    heading = re.sub(r"[\s_-]+", "_", cell.casefold()).removeprefix("limits.")
    return "email" if heading in EMAIL_HEADINGS else heading.replace(".limits.", ".")


def _find_header(rows: list[Row]) -> int | None:
    candidates = enumerate(rows[: MOST_TITLE_ROWS + 1])
    return next((at for at, row in candidates if {"name", "email"} & set(map(_heading, row.cells))), None)


def _plain_list(text: str, tables: dict[str, list[Row]]) -> ClassList:
    found = _one_column(text, tables, after=0)
    names = [name for name, _ in found.keys]
    if len(names) > 1:
        is_odd_one_out = "@" not in names[0] and all("@" in name for name in names[1:])
        if is_odd_one_out or _HEADING_WORDS.fullmatch(names[0]):
            found.warnings.append(f"The first line, {names[0]!r}, got a key too. If it is a heading, revoke that key.")
    return found


def _one_column(text: str, tables: dict[str, list[Row]], after: int) -> ClassList:
    """Names, one on each line below line `after`. A comma with a space after it may be part of a name: "Doe, Jr."."""
    lines = [(number, line.strip()) for number, line in enumerate(io.StringIO(text, newline=None), 1) if number > after]
    lines = [(number, line) for number, line in lines if line.strip(f'{DELIMITERS}" ')]
    fix = "Give the table a header with a column `name` or `email`, or put a name that holds a comma in quotes"
    names, doubtful = [], []
    quoted = {row.line: row.cells[0] for row in tables[","] if not any(row.cells[1:])}
    for number, line in lines:
        name = line.rstrip(f"{DELIMITERS} ")
        if name.startswith('"') and name.endswith('"') and '","' not in name and '";"' not in name and number in quoted:
            name = quoted[number].rstrip(DELIMITERS)
        elif re.search(r'[,;](\S|\s+")|\t', name) or ("@" in name and re.search("[,;]", name)):
            raise _mistake(number, f"has several cells ({line[:60]!r}), and no header says what they are. {fix}")
        elif re.search("[,;]", name):
            doubtful.append((number, line))
        names.append((number, name))
    if not after and 2 * len(doubtful) > len(names):
        number, line = doubtful[0]
        raise _mistake(number, f"could be one name or several cells ({line[:60]!r}). {fix}")
    if after:
        names = [(number, name) for number, name in names if _heading(name) not in ("name", "email")]
        for number, name in names:
            _refuse_footer(number, name)
    return ClassList(_checked([(number, name, {}) for number, name in names]), [])


def _table(header: Row, rows: list[Row], delimiter: str) -> ClassList:
    headings = [_heading(cell) for cell in header.cells]
    ignored = _check_header(header, headings)
    name_column = "name" if "name" in headings else "email"
    rows = [row for row in rows if row.cells != header.cells]  # each page of an export may repeat it
    are_rows_filled = 2 * sum(_filled(row) > 1 for row in rows) > len(rows)
    keys = []
    for at, row in enumerate(in_slices(rows)):
        if any(
            cell and not heading
            for cell, heading in zip(row.cells[1:], headings[1:] + [""] * len(row.cells), strict=False)
        ):
            raise _mistake(row.line, f"has a cell under no heading. Put a value that holds {delimiter!r} in quotes")
        cells = dict(zip(headings, row.cells, strict=False))
        if not (name := cells.get(name_column)):
            raise _mistake(row.line, f"has nothing in the column `{name_column}`. Fill it in, or remove the row")
        if {"name", "email"} & set(map(_heading, row.cells)):
            raise _mistake(row.line, f"looks like a header, as line {header.line} does. Remove one of them")
        if name_column == "email" and not re.fullmatch(r"[^@\s]+@[^@\s]+", name):
            raise _mistake(row.line, f"has {name[:60]!r} in the column `email`. Write an address, or remove the row")
        stands_apart = len(row.cells) == 1 or (at == len(rows) - 1 and row.line > rows[at - 1].line + 1)
        _refuse_footer(row.line, name, are_rows_filled and _filled(row) == 1 and stands_apart and "@" not in name)
        try:
            keys.append((row.line, name, read_terms(cells, delimiter)))
        except ApiError as error:
            raise _refusal_at(row.line, error) from None
    warnings = [f"These columns are not terms, and were not used: {', '.join(map(repr, ignored[:20]))}."]
    return ClassList(_checked(keys), warnings if ignored else [])


def _check_header(header: Row, headings: list[str]) -> list[str]:
    """Returns the columns that will not be used."""
    ignored = []
    for cell, heading in zip(header.cells, headings, strict=True):
        if heading in ("name", "email", *TERM_COLUMNS):
            if headings.count(heading) > 1:
                raise _mistake(header.line, f"has the column `{heading}` twice. Remove or rename one")
        elif meant := difflib.get_close_matches(heading[:100], TERM_COLUMNS, 1, 0.75):
            fix = f"Write `{meant[0]}` if you mean that term, or else remove the column"
            raise _mistake(header.line, f"has the column {cell[:60]!r}. {fix}")
        elif heading:
            ignored.append(cell[:60])
    return ignored


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _refuse_footer(line: int, name: str, stands_apart: bool = False) -> None:
    if stands_apart or _FOOTER.fullmatch(name):
        raise _mistake(line, f"looks like a note or a total ({name[:60]!r}). Remove it, or fill in its other cells")


def _checked(keys: list[tuple[int, str, Json]]) -> list[tuple[str, Json]]:
    first: dict[str, int] = {}
    for line, name, terms in in_slices(keys):
        try:
            check_name(name)
            changed_terms({}, terms)
        except ApiError as error:
            raise _refusal_at(line, error) from None
        if first.setdefault(name, line) != line:
            raise _mistake(line, f"has {name!r}, as line {first[name]} does. A name cannot be given more than once")
    return [(name, terms) for _, name, terms in keys]


def _refusal_at(line: int, error: ApiError) -> ApiError:
    return _mistake(line, f"cannot be used: {error.message.rstrip('.')}")


def _mistake(line: int, problem: str) -> ApiError:
    return ApiError(400, f"Line {line} {problem}. No key was made.", "invalid_value", param="class_list")
