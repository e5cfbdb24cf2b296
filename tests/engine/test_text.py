import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_server.engine.stop_strings import StopStrings
from llm_server.engine.vocabulary import ReplyDecoder, Vocabulary
from tests.engine.tiny_model import END, write_tokenizer
from tests.support.installs import model_folder

quick = settings(derandomize=True, deadline=None, max_examples=300)


@quick
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_a_reply_is_cut_at_the_same_place_however_it_is_divided(pieces, stops):
    whole = "".join(pieces)
    expected = whole, False
    for end in reversed(range(len(whole) + 1)):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(lengths)], True

    cutter, sent, stopped = StopStrings(stops), "", False
    for piece in pieces:
        text, stopped = cutter.feed(piece)
        sent += text
        if stopped:
            break
    assert (sent + cutter.flush(), stopped) == expected


def test_text_that_cannot_begin_a_stop_string_is_not_held_back():
    assert StopStrings(["</end>"]).feed("a < b </e") == ("a < b ", False)


@pytest.fixture(scope="module", params=["byte fallback", pytest.param("byte-level BPE", marks=pytest.mark.slow)])
def vocabulary(request, random_model):
    return Vocabulary(Path(random_model) if request.param == "byte fallback" else model_folder())


@quick
@given(prompt=st.text("a é🙂語\ufffd"), reply=st.text("a \né🙂語\ufffd"))
def test_decoding_token_by_token_gives_the_reply_and_nothing_of_the_prompt(vocabulary, prompt, reply):
    decoder = ReplyDecoder(vocabulary, vocabulary.encode(prompt), True)
    assert "".join(map(decoder.feed, vocabulary.encode(reply + "."))) == reply + "."


def test_spaces_survive_a_tokenizer_that_strips_the_first(tmp_path):
    write_tokenizer(tmp_path)
    decoding = json.loads((tmp_path / "tokenizer.json").read_text())["decoder"]
    decoding["decoders"].append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    write_tokenizer(tmp_path, decoder=decoding)
    decoder = ReplyDecoder(Vocabulary(tmp_path), list(b"One"), True)
    assert "".join(map(decoder.feed, [*b" two", END, *b"  three"])) == " two  three"
