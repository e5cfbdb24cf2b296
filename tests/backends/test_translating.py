"""Framing, cumulative text and prompt templates, with no I/O."""

import itertools
import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_server.backends.fastchat.templates import Conversation
from llm_server.backends.translating.streams import GrowingText
from llm_server.protocol.chat_template import ChatTemplate
from llm_server.protocol.errors import ApiError, MalformedOutput
from llm_server.protocol.frames import MAX_EMPTY_FRAMES, MAX_FRAME_BYTES, read_frames
from tests.backends.engines import CHATML, encoded
from tests.support.real_engines import fastchat_python

cuts = st.lists(st.integers(0, 200))


def split_at(data, places):
    edges = [0, *sorted(places), max(200, len(data))]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def outcome(pieces):
    found = []
    try:
        found.extend(read_frames(pieces))
    except MalformedOutput as error:
        found.append(str(error))
    return found


@given(st.lists(st.tuples(st.text(max_size=8), st.sampled_from([b"\0", b"\n", b"\r\n", b"\0\0", b"\n\0"]))), cuts)
def test_frames_survive_any_split(sent, places):
    data = b"".join(encoded({"text": text}, end) for text, end in sent)
    assert outcome(split_at(data, places)) == [{"text": text} for text, _ in sent]


@given(st.lists(st.sampled_from([b"{}", b'{"a":"\xc3\xa9"}', b"\0", b"\n", b" ", b"{", b"[]", b"\xff"])), cuts)
def test_bad_bytes_give_the_same_frames_and_error_however_they_are_split(parts, places):
    data = b"".join(parts)
    assert outcome(split_at(data, places)) == outcome([data]) == outcome(bytes([byte]) for byte in data)


def test_the_limits_of_framing():
    assert outcome([b'{"a":1}\0{"b":2}']) == [{"a": 1}, {"b": 2}]
    assert outcome([b'{"a":1}\0{"b"']) == [{"a": 1}, "the stream ended inside a frame"]
    assert outcome([b"\0" * MAX_EMPTY_FRAMES + b"{}\0"] * 2) == [{}, {}]
    assert outcome(itertools.repeat(b"\0")) == ["it sent over 10000 empty frames in a row"]
    assert outcome(itertools.repeat(b"x" * 1024)) == ["a frame is longer than 16 MB"]
    assert outcome([b"{}\0" + b" " * MAX_FRAME_BYTES + b"{}\0"]) == [{}, "a frame is longer than 16 MB"]


def pieces_of(texts, removable=()):
    growing = GrowingText(removable)
    return [*map(growing.advance, texts[:-1]), growing.finish(texts[-1])]


@given(st.text("ab 🙂é\ufffd", max_size=30), st.text("abé", min_size=1, max_size=4), cuts)
def test_the_pieces_add_up_to_the_final_text(whole, stop, places):
    final = whole.partition(stop)[0]
    raw = (final + stop if stop in whole else final).encode()
    partial = [raw[: place % max(1, len(raw))].decode(errors="replace") for place in places]
    frames = sorted(partial, key=lambda text: len(text.rstrip("\ufffd")))
    assert "".join(pieces_of([*frames, final], [stop])) == final


def test_text_is_held_back_no_longer_than_it_must_be():
    assert pieces_of(["a", "aE", "aEx", "aEx\ufffd", "aEx\ufffd"], ["END"]) == ["a", "", "Ex", "", "\ufffd"]


def test_spaces_may_be_tidied_away_but_nothing_else():
    assert pieces_of(["do n", "do n '", "don't go", "don't go on"]) == ["do n", " '", "t go", " on"]
    assert pieces_of(["a . ", "a. b"]) == ["a . ", "b"]
    with pytest.raises(MalformedOutput, match="changed text"):
        pieces_of(["cat", "cow"])


def test_a_chat_template_runs_in_a_sandbox_and_its_refusals_are_the_clients():
    messages = [{"role": "user", "content": "{{ 1 }}"}]
    source = '{% set eos_token = "</s>" %}{{ bos_token + messages[0].content + eos_token }}'
    assert ChatTemplate(source).prompt(messages) == "{{ 1 }}</s>"
    for source, message in (("{{ raise_exception('No.') }}", "No."), ("{{ messages.pop() }}", "unsafe")):
        with pytest.raises(ApiError, match=message):
            ChatTemplate(source).prompt(messages)
    with pytest.raises(ValueError, match="set eos_token"):
        ChatTemplate("{{ eos_token }}")


def test_a_conversation_that_is_not_understood_is_never_guessed_at():
    for fields in ({"sep_style": 99}, {"system_message_vision": "", "sep_style": 8}):
        with pytest.raises(ApiError, match="set a chat_template"):
            Conversation(CHATML | fields).prompt([{"role": "user", "content": "Hi"}])
    renumbered = Conversation(CHATML | {"system_message_vision": "", "sep_style": 10})
    assert renumbered.prompt([]) == Conversation(CHATML).prompt([])
    for fields in ([], CHATML | {"roles": [1]}, CHATML | {"sep": 1}):
        with pytest.raises(MalformedOutput):
            Conversation(fields)


@pytest.mark.large
@pytest.mark.timeout(900)
def test_every_template_of_fastchats_gives_the_prompt_that_fastchat_gives():
    program = """if True:
        import dataclasses, json
        from fastchat.conversation import conv_templates
        cases = []
        for template in conv_templates.values():
            for system in (None, "", "Be {brief}."):
                chat = template.copy()
                messages = [] if system is None else [{"role": "system", "content": system}]
                if system is not None:
                    chat.set_system_message(system)
                for turn, text in enumerate(["One\\n\\n1", "Two", "Three"]):
                    chat.append_message(chat.roles[turn % 2], text)
                    messages.append({"role": ("user", "assistant")[turn % 2], "content": text})
                chat.append_message(chat.roles[1], None)
                if template.sep_style:
                    cases.append([dataclasses.asdict(template), messages, chat.get_prompt()])
        print(json.dumps(cases))
    """
    cases = json.loads(subprocess.check_output([fastchat_python(), "-c", program]))
    assert {fields["sep_style"] for fields, _, _ in cases} == set(range(1, 20))
    for fields, messages, prompt in cases:
        assert Conversation(fields).prompt(messages) == prompt, fields["name"]
