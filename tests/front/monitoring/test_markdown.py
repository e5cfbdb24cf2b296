"""The route that parses Markdown for the chat page, and its bounds."""

import pytest

from llm_server.pages.markdown import MOST_AT_ONCE_PER_CLIENT, MOST_CHARACTERS

SETTINGS = {"trusted_proxies": ["127.0.0.1"]}
COSTLY = "![" * (MOST_CHARACTERS // 2)


def parse(stack, text, address="192.0.2.1"):
    return stack.post("/api/markdown", {"text": text}, headers={"X-Forwarded-For": address})


def test_the_answer_is_a_tree_in_which_html_is_text(stack):
    assert parse(stack, "<b>a</b> *b*\n\n```c x\n1\n```").json()["blocks"] == [
        {"tag": "p", "line": 0, "children": ["<b>a</b> ", {"tag": "em", "children": ["b"]}]},
        {"tag": "pre", "line": 2, "language": "c", "children": ["1\n"]},
    ]


@pytest.mark.parametrize("text", ["*" * 3000 + "a" + "*" * 3000, ">" * 3000 + "a", "\ud800 \x00", "[a](\ud800)", ""])
def test_odd_text_is_parsed(stack, text):
    assert parse(stack, text).status_code == 200


@pytest.mark.parametrize("size", [MOST_CHARACTERS + 1, 10 * MOST_CHARACTERS])
def test_a_long_text_is_refused_and_that_is_not_traffic(stack, size):
    response = parse(stack, "a" * size)
    assert response.status_code == 413
    assert str(MOST_CHARACTERS) in response.json()["error"]["message"]
    assert "too_large" not in stack.logs


def test_costly_texts_are_given_up_and_hold_nobody_else_back(stack, background):
    flood = [background(parse, stack, COSTLY) for _ in range(MOST_AT_ONCE_PER_CLIENT + 2)]
    assert parse(stack, "*mine*", "192.0.2.2").ok
    assert stack.chat().ok
    assert not all(future.done() for future in flood)
    assert {future.result().status_code for future in flood} == {422, 429}
