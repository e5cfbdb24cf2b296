"""Reads a key's terms from a spreadsheet's cells, in the spellings that cannot be misread."""

import re
from collections.abc import Mapping
from types import MappingProxyType

from llm_server.accounts.records.validation import DEFAULT, EACH_USER, KEY_TERMS, NONE
from llm_server.protocol.errors import bad_field
from llm_server.protocol.jsonio import Json
from llm_server.settings.model import KeyLimits

_THOUSANDS = "[1-9][0-9]{0,2}(,[0-9]{3}|[.][0-9]{2}0)"  # or a fraction, which nobody can tell

# Heading -> where its value goes among the terms.
TERM_COLUMNS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        **{name: (name,) for name, kind in KEY_TERMS.items() if kind is not dict},
        **{name: ("limits", name) for name in KeyLimits.model_fields},
        **{f"each_user.{name}": ("each_user", name) for name, kind in EACH_USER.items() if kind is not dict},
        **{f"each_user.{name}": ("each_user", "limits", name) for name in KeyLimits.model_fields},
    }
)


def read_terms(cells: Mapping[str, str], delimiter: str) -> Json:
    """The changes that one row asks for, as the admin API takes them. An empty cell asks for none."""
    terms: Json = {}
    for heading, text in cells.items():
        if text and heading in TERM_COLUMNS:
            *sections, name = TERM_COLUMNS[heading]
            place = terms
            for section in sections:
                place = place.setdefault(section, {})
            is_limit = "limits" in sections
            place[name] = DEFAULT if is_limit and text.lower() == DEFAULT else read_value(heading, text, delimiter)
    return terms


def read_value(heading: str, text: str, delimiter: str) -> object:
    kind, word = KEY_TERMS.get(heading.removeprefix("each_user."), int), text.lower()
    if kind is list and word == NONE:
        raise bad_field(heading, f"cannot be `{NONE}`; leave the cell empty to allow all")
    if word in (NONE, DEFAULT):
        return None
    if kind is list:
        return [name.strip() for name in re.split("[,;\n]", text) if name.strip()]
    if kind is bool:
        if word not in ("true", "yes", "1", "false", "no", "0"):
            raise bad_field(heading, f"must be true or false, not {text[:40]!r}")
        return word in ("true", "yes", "1")
    if kind is float:
        if not re.fullmatch(r"[0-9]{0,9}[.,]?[0-9]{1,20}", text) or re.fullmatch(_THOUSANDS, text):
            raise bad_field(heading, f"must be a number such as 2 or 0.5, not {text[:40]!r}")
        return float(text.replace(",", "."))
    return _whole_number(heading, text, delimiter) if kind is int else text


def _whole_number(heading: str, text: str, delimiter: str) -> int:
    """200.000 is refused, since it may be 200. So is 200,000, unless commas also part the cells."""
    digits = text.replace("\N{MINUS SIGN}", "-")
    grouped = re.fullmatch(r"[1-9][0-9]{0,2}([\s',.])[0-9]{3}(\1[0-9]{3})*", digits)
    if grouped and (grouped[2] or grouped[1] not in ",." or grouped[1] == delimiter):
        digits = digits.replace(grouped[1], "")
    if not (whole := re.fullmatch(r"([+-]?[0-9]{1,18})([.,]00?)?", digits)):
        raise bad_field(heading, f"must be a whole number in plain digits, such as 200000, not {text[:40]!r}")
    return int(whole[1])
