"""Lists of people as spreadsheets save them: each is read rightly, or refused with its cause."""

import csv
import io

import pytest

from llm_server.accounts.records.class_list import read_class_list, read_saved_list
from llm_server.accounts.records.validation import changed_terms
from llm_server.protocol.errors import ApiError
from tests.records.helpers import run, run_json
from tests.support.waiting import free_port

TWO = [("s01@uni.example", {"group": "cs101"}), ("s02@uni.example", {})]
CLASS = 'email,first,last,group\ns01@uni.example,Zoë,Müller,cs101\ns02@uni.example,Mary Ann,"O\'Brien, Jr.",\n'


def read(text):
    return [(name, changed_terms({}, terms)) for name, terms in read_class_list(text).keys]


@pytest.mark.parametrize(
    "text",
    [
        CLASS,
        "\ufeff" + CLASS.replace("\n", "\r\n"),
        CLASS.replace("\n", "\r"),
        "E-Mail;Last;Group\ns01@uni.example;Müller, Dr.;cs101\ns02@uni.example;O'Brien;\n",
        "Group\tEmail Address\ncs101\ts01@uni.example\n\ts02@uni.example\n",
        "CS 101, autumn,,\n,,\n" + CLASS.replace("cs101\n", "cs101\n,,,\n\n"),
        "sep=;\nemail;group\ns01@uni.example;cs101\nemail;group\ns02@uni.example\n",
        ',"email", "group"\n1," s01@uni.example ", cs101\n2,s02@uni.example,\n',
        "name,email,group\ns01@uni.example,a@x,cs101\ns02@uni.example,b@x,\n",
    ],
)
def test_a_table_is_read_however_it_was_saved(text):
    assert read(text) == TWO


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("ann\n\n Bob Roe \nDoe, Jr.\nmail\n", ["ann", "Bob Roe", "Doe, Jr.", "mail"]),
        ("ann,,\n,,\nbob,,\n", ["ann", "bob"]),
        ('"Doe, John"\n"Roe, Ann"\n', ["Doe, John", "Roe, Ann"]),
        ("Class list\nName\nDoe, John\nAnn\N{NO-BREAK SPACE}Lee\n", ["Doe, John", "Ann Lee"]),
    ],
)
def test_one_column_is_a_list_of_names(text, names):
    assert read(text) == [(name, {}) for name in names]


@pytest.mark.parametrize(
    ("column", "cell", "terms"),
    [
        ("Tokens per day", "200 000", {"tokens_per_day": 200000}),
        ("tokens_per_month", "2.500.000", {"tokens_per_month": 2500000}),
        ("priority", "-5,0", {"priority": -5}),
        ("weight", "1,5", {"weight": 1.5}),
        ("expires", "01.02.2030", {"expires": "2030-02-01"}),
        ("expires", "2030/12/31 00:00", {"expires": "2030-12-31"}),
        ("expires", "6/30/2030", {"expires": "2030-06-30"}),
        ("expires", "30 June 2030", {"expires": "2030-06-30"}),
        ("expires", "2030-06-07", {"expires": "2030-06-07"}),
        ("models", "a, llama-*", {"models": ["a", "llama-*"]}),
        ("per-user", "TRUE", {"per_user": True}),
        ("requests_per_minute", "none", {"limits": {"requests_per_minute": None}}),
        ("each_user.limits.queued_requests", "3", {"each_user": {"limits": {"queued_requests": 3}}}),
    ],
)
def test_a_column_sets_a_term(column, cell, terms):
    assert read(f"name;{column}\nann;{cell}\n") == [("ann", terms)]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (CLASS.partition("\n")[2], "Line 1 has several cells"),
        ("ann, cs101\nbob, cs101\n", "one name or several cells"),
        ("wiki\nemail\nchat\n", "Line 2 could be a header or a name"),
        ("Name,CS 101\nemail,first\ns01@uni.example,Ann\n", "Line 2 looks like a header"),
        ("name,group\nDoe, John,cs101\n", "Line 2 has a cell under no heading"),
        ('name,group\n"Doe,cs101\nbob,cs101\n', "Line 2 cannot be used"),
        ("name,group\nann,a\n,b\n", "Line 3 has nothing in the column `name`"),
        ("name,group\nann,a\nbob,a\nann,b\n", "as line 2 does"),
        ("name,priority\nann,1\nTotal,1\n", "a note or a total"),
        ("name,group\nann,a\nbob,a\n,\nExported on Monday,\n", "Line 5 looks like a note"),
        ("email,first\ns01@uni.example,Ann\n2 students,\n", "Write an address"),
        ("name,token per day\nann,5\n", "`tokens_per_day`"),
        ("name,group,Group\nann,a,b\n", "twice"),
        ("name;tokens_per_day\nann;200.000\n", "plain digits"),
        ("name,tokens_per_day\nann,1.23E+07\n", "plain digits"),
        ("name,expires\nann,01/02/2030\n", "2027-01-31"),
        ("name,expires\nann,June 2030\n", "2027-01-31"),
        ("name,expires\nann,6/30/30\n", "2027-01-31"),
        ("name,expires\nann,47664\n", "2027-01-31"),
        ("name,key_sha256\nann,sk-1234\n", "64 hex digits"),
        ("name,key_sha256\nann\n", "64 hex digits"),
        ("name,key_sha265\nann,1\n", "`key_sha256`"),
        ("Who,Number\nann,1\n", "--name-column"),
        ("First name,Last name,Email address\nAnn,Lee,\n", "Line 2 has nothing in the column `email`"),
        ("First name,Email address,token per day\nAnn,a@x,5\n", "`tokens_per_day`"),
        ("name,priority\nann,101\n", "100"),
        ("name,group\n", "no row follows"),
    ],
)
def test_a_doubtful_list_is_refused_with_its_line(text, says):
    with pytest.raises(ApiError, match=says):
        read_class_list(text)


CANVAS = """Student,ID,SIS User ID,SIS Login ID,Section,Essay (12)
,,,,,Manual Posting
    Points Possible,,,,,10.00
"Müller, Zoë",1,u1,s01@uni.example,CS 101,9.00
"Lee, Ann",2,u2,s02@uni.example,CS 101,
"Student, Test",3,,8f1c9a,CS 101,
"""
MOODLE = "First name,Last name,Email address,Groups\nZoë,Müller,s01@uni.example,Lab A\nAnn,Lee,s02@uni.example,\n"
CLASSROOM = """Last Name,First Name,Email Address,Essay
Date,,,6/30/2030
Points,,,100
Müller,Zoë,s01@uni.example,90
Lee,Ann,s02@uni.example,
"""


@pytest.mark.parametrize("text", [CANVAS, MOODLE, CLASSROOM])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_teaching_platforms_export_is_read_as_it_is(text, encoding):
    assert read_saved_list(text.encode(encoding)).keys == [(name, {}) for name, _ in TWO]


def test_a_named_column_names_the_keys():
    assert read_class_list(CANVAS, "student").keys == [("Müller, Zoë", {}), ("Lee, Ann", {})]
    with pytest.raises(ApiError, match="no column 'Pupil'"):
        read_class_list(CANVAS, "Pupil")


def test_namesakes_are_told_apart_by_their_addresses():
    names = [name for name, _ in read("name,email\nAnn Lee,a@x\nBo,b@x\nAnn Lee,c@x\n")]
    assert names == ["Ann Lee (a@x)", "Bo", "Ann Lee (c@x)"]


def test_a_code_page_that_is_not_western_is_refused():
    with pytest.raises(ApiError, match="CSV UTF-8"):
        read_saved_list("name\nИван Петров\nЮлия Шмидт\n".encode("cp1251"))  # noqa: RUF001


def test_a_first_line_that_may_be_a_heading_gets_a_warning():
    assert "'Students'" in read_class_list("Students\nann\nbob\n").warnings[0]


def test_the_command_makes_every_key_or_none_and_warns(site):
    config = site(cluster=[{"backend_url": f"http://127.0.0.1:{free_port()}", "models": ["llama-3"]}]).config
    assert "No group is named 'cs101'" in run(config, "keys", "add", "--from", "-", stdin=CLASS, succeeds=False).stderr
    assert run_json(config, "keys", "list")["keys"] == []
    run(config, "groups", "add", "cs101")
    words = ["=1+1", "--from", "-", "--csv", "--models", "lama-3", "--expires", "31.12.2020"]
    result = run(config, "keys", "add", *words, stdin=CLASS)
    assert [row["name"] for row in csv.DictReader(io.StringIO(result.stdout))] == ["'=1+1", *dict(TWO)]
    for warning in ("'first', 'last'", "matches 'lama-3'", "2020-12-31 is in the past", "No running server"):
        assert warning in result.stderr
