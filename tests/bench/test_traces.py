import itertools

import pytest

from bench.sessions import read_sessions, turns_of
from bench.traces import common_stretch, read_trace

HEAD = "TIMESTAMP,ContextTokens,GeneratedTokens"


def azure(path, *seconds, encoding="utf-8", newline="\n"):
    rows = [f"2023-11-16 18:17:{second:02}.2500000,{600 + second},{second}" for second in seconds]
    path.write_text("\n".join([HEAD, *rows, ""]), encoding, newline=newline)
    return path


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["clean", "bom-crlf"])
def test_a_stretch_of_azures_file_keeps_its_lengths(tmp_path, saved):
    arrivals = read_trace(azure(tmp_path / "trace.csv", 1, 2, 3, 4, **saved), first=1, count=2)
    assert [(len(a.messages(0)[0]["content"]), a.generated_tokens) for a in arrivals] == [(602 * 4, 2), (603 * 4, 3)]


def test_two_traces_are_cut_at_the_same_moments(tmp_path):
    traces = [read_trace(azure(tmp_path / "a.csv", 0, 11, 13, 20)), read_trace(azure(tmp_path / "b.csv", 10, 12, 16))]
    stretches = common_stretch(traces, start=2, seconds=5)
    assert [[arrival.seconds for arrival in arrivals] for arrivals in stretches] == [[1], [0, 4]]


def test_a_trace_that_ends_too_soon_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs requests from 30 to 35 s"):
        common_stretch([read_trace(azure(tmp_path / "a.csv", 1, 2))], start=30, seconds=5)


def test_another_kind_of_file_is_refused(tmp_path):
    (path := tmp_path / "other.csv").write_text("name,age\nAda,36\n")
    with pytest.raises(ValueError, match="neither Mooncake's JSON lines nor Azure's"):
        read_trace(path)


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["clean", "bom-crlf"])
def test_an_agents_turn_keeps_what_its_record_shares_with_the_last(tmp_path, saved):
    rows = [
        "session,input,shared,output,gap,calls_tool",
        "0,25600,0,9,0,1",
        "0,28160,25600,9,1,1",
        "0,30720,20480,9,2,0",
    ]
    (path := tmp_path / "sessions.csv").write_text("\n".join(rows), **saved)
    turns = list(itertools.islice(turns_of(0, read_sessions(path), seed=0), 6))
    first, second, edited = (turn.blocks for turn in turns if turn.session == "0-0-1")
    assert [len(first), len(second), len(edited)] == [100, 110, 120]
    assert [len({*first} & {*second}), len({*second} & {*edited})] == [100, 80]


def test_a_file_that_has_no_sessions_is_refused(tmp_path):
    with pytest.raises(ValueError, match="columns session, input"):
        read_sessions(azure(tmp_path / "a.csv", 1, 2))
