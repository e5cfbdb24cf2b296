"""Reads whom to make keys for: a plain list of names, or a table as a spreadsheet saves it.

Every row becomes a live key, so whatever could be read in two ways is refused, with its line and the fix.
"""

import collections
import csv
import difflib
import io
import re
from typing import NamedTuple

from llm_server.accounts.records.cells import TERM_COLUMNS, read_terms
from llm_server.accounts.records.slices import in_slices
from llm_server.accounts.records.validation import changed_terms, check_name
from llm_server.protocol.errors import ApiError, bad_field
from llm_server.protocol.jsonio import Json

DELIMITERS = ",;\t"
ENCODINGS = ("utf_8", "utf_16", "cp1252")  # in a short list, other code pages cannot be told from the last
EMAIL_HEADINGS = ("email", "e_mail", "email_address", "e_mail_address")
NAME_COLUMNS = ("name", "email", "sis_login_id", "username")  # the first that a table has names its keys
# A teaching platform's export has one of these. Its other columns are marks and the like, and no misspelt terms.
PLATFORM_HEADINGS = ("sis_login_id", "first_name", "last_name", "surname")
# What Canvas and Google Classroom put between the header and the first student.
SUBHEADINGS = ("", "points possible", "points", "date", "due date")
CANVAS_TEST_STUDENT = "Student, Test"
KEY_HASH = "key_sha256"
MOST_TITLE_ROWS = 10
MOST_LINES = 100_000
_HEADING_WORDS = re.compile(
    r"(user|student|full|login)?[ _]?(names?|id)|e-?mails|students?|users?|logins?", re.IGNORECASE
)
_NAME_IT = "If the table has a header, say which column names the keys (--name-column)"
_FOOTER = re.compile(r"(grand |sub)?totals?:?|sum:?|#.*", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]


class ClassList(NamedTuple):
    keys: list[tuple[str, Json]]  # names, each with the terms that its row sets
    warnings: list[str]


def read_saved_list(data: bytes, name_column: str | None = None) -> ClassList:
    """The same, from a file's bytes."""
    from charset_normalizer import from_bytes  # few processes ever read a list

    if (decoded := from_bytes(data, cp_isolation=list(ENCODINGS)).best()) is None:
        message = 'The file is not UTF-8. Save it as "CSV UTF-8". No key was made.'
        raise ApiError(400, message, "invalid_value", param="class_list")
    found = read_class_list(str(decoded), name_column)
    if decoded.encoding == "cp1252" and not all(name.isascii() for name, _ in found.keys):
        found.warnings.append(
            'The file was read as Western European text. If names look wrong, save it as "CSV UTF-8".'
        )
    return found


def read_class_list(text: str, name_column: str | None = None) -> ClassList:
    """Raises ApiError."""
    name_columns = (_heading(name_column),) if name_column else NAME_COLUMNS
    text = text.removeprefix("\ufeff").replace("\N{NO-BREAK SPACE}", " ")
    if text.count("\n") + text.count("\r") > 2 * MOST_LINES:
        raise ApiError(400, f"The list has over {MOST_LINES} lines.", "invalid_value", param="class_list")
    tables = {delimiter: _rows(text, delimiter) for delimiter in DELIMITERS}
    found_at = {delimiter: _find_header(rows, name_columns) for delimiter, rows in tables.items()}
    headers = {delimiter: at for delimiter, at in found_at.items() if at is not None}
    if not headers and name_column:
        raise _mistake(
            1, f"and the next {MOST_TITLE_ROWS} have no column {name_column[:60]!r}. Give a column's heading"
        )
    if not headers:
        return _plain_list(text, tables)
    delimiter = max(headers, key=lambda delimiter: len(tables[delimiter][headers[delimiter]].cells))
    rows, at = tables[delimiter], headers[delimiter]
    if len(rows[at].cells) == 1:
        if at and not any(" " in row.cells[0] or "=" in row.cells[0] for row in rows[:at]):
            raise _mistake(rows[at].line, "could be a header or a name. Move it to the top, or remove it")
        found = _one_column(text, tables, after=rows[at].line)
    else:
        found = _table(rows[at], rows[at + 1 :], delimiter, name_columns)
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


def _find_header(rows: list[Row], name_columns: tuple[str, ...]) -> int | None:
    candidates = enumerate(rows[: MOST_TITLE_ROWS + 1])
    return next((at for at, row in candidates if not set(map(_heading, row.cells)).isdisjoint(name_columns)), None)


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
    fix = f"{_NAME_IT}, or else give it one. Put a name that holds a comma in quotes"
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


def _table(header: Row, rows: list[Row], delimiter: str, name_columns: tuple[str, ...]) -> ClassList:
    headings = [_heading(cell) for cell in header.cells]
    name_column = next(heading for heading in name_columns if heading in headings)
    ignored = _check_header(header, headings, name_column)
    rows = [row for row in rows if row.cells != header.cells]  # each page of an export may repeat it
    are_rows_filled = 2 * sum(_filled(row) > 1 for row in rows) > len(rows)
    keys: list[tuple[int, str, Json]] = []
    emails, skipped = [], []
    for at, row in enumerate(in_slices(rows)):
        if any(
            cell and not heading
            for cell, heading in zip(row.cells[1:], headings[1:] + [""] * len(row.cells), strict=False)
        ):
            raise _mistake(row.line, f"has a cell under no heading. Put a value that holds {delimiter!r} in quotes")
        cells = dict.fromkeys(headings, "") | dict(zip(headings, row.cells, strict=False))
        name = cells[name_column]
        is_subheading = not keys and row.cells[0].casefold() in SUBHEADINGS and name in ("", row.cells[0])
        if (is_subheading and _is_export(headings)) or cells.get("student") == CANVAS_TEST_STUDENT:
            skipped.append(str(row.line))
            continue
        if not name:
            raise _mistake(row.line, f"has nothing in the column `{name_column}`. Fill it in, or remove the row")
        may_be_no_key = KEY_HASH not in cells  # no header or total has a hash
        if may_be_no_key and {"name", "email"} & set(map(_heading, row.cells)):
            raise _mistake(row.line, f"looks like a header, as line {header.line} does. Remove one of them")
        if name_column == "email" and not re.fullmatch(r"[^@\s]+@[^@\s]+", name):
            raise _mistake(row.line, f"has {name[:60]!r} in the column `email`. Write an address, or remove the row")
        stands_apart = len(row.cells) == 1 or (at == len(rows) - 1 and row.line > rows[at - 1].line + 1)
        if may_be_no_key:
            _refuse_footer(row.line, name, are_rows_filled and _filled(row) == 1 and stands_apart and "@" not in name)
        try:
            keys.append((row.line, name, read_terms(cells, delimiter) | _known_key(cells)))
        except ApiError as error:
            raise _refusal_at(row.line, error) from None
        emails.append(cells.get("email") if name_column != "email" else None)
    times = collections.Counter(name for _, name, _ in keys)
    keys = [
        (line, f"{name} ({email})" if email and times[name] > 1 else name, terms)
        for (line, name, terms), email in zip(keys, emails, strict=True)
    ]
    warnings = [f"These columns are not terms, and were not used: {', '.join(map(repr, ignored[:20]))}."] * bool(
        ignored
    )
    warnings += [f"These lines are not people, and got no key: {', '.join(skipped[:20])}."] * bool(skipped)
    return ClassList(_checked(keys), warnings)


def _known_key(cells: dict[str, str]) -> Json:
    """The hash of a key that its holder has already. With that column, no row gets a new key by mistake."""
    if KEY_HASH not in cells:
        return {}
    if not re.fullmatch("[0-9a-fA-F]{64}", cells[KEY_HASH]):
        raise bad_field(KEY_HASH, "must be 64 hex digits: the SHA-256 of the key, and not the key itself")
    return {KEY_HASH: cells[KEY_HASH].lower()}


def _is_export(headings: list[str]) -> bool:
    return not set(headings).isdisjoint(PLATFORM_HEADINGS)


def _check_header(header: Row, headings: list[str], name_column: str) -> list[str]:
    """Returns the columns that will not be used."""
    ignored, known = [], (*TERM_COLUMNS, KEY_HASH)
    for cell, heading in zip(header.cells, headings, strict=True):
        if heading in (name_column, "email", *known):
            if headings.count(heading) > 1:
                raise _mistake(header.line, f"has the column `{heading}` twice. Remove or rename one")
        elif (meant := difflib.get_close_matches(heading[:100], known, 1, 0.75)) and not (
            _is_export(headings) and "_" not in meant[0]  # "Groups" and "Weight 1" are the platform's own
        ):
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
            changed_terms({}, {term: value for term, value in terms.items() if term != KEY_HASH})
        except ApiError as error:
            raise _refusal_at(line, error) from None
        if first.setdefault(name, line) != line:
            raise _mistake(line, f"has {name!r}, as line {first[name]} does. A name cannot be given more than once")
    return [(name, terms) for _, name, terms in keys]


def _refusal_at(line: int, error: ApiError) -> ApiError:
    return _mistake(line, f"cannot be used: {error.message.rstrip('.')}")


def _mistake(line: int, problem: str) -> ApiError:
    return ApiError(400, f"Line {line} {problem}. No key was made.", "invalid_value", param="class_list")
