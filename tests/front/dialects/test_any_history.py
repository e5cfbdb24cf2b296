"""A client cannot take something out of its own history, so nothing in it may fail its later turns."""

import base64
import json
import resource

import psutil
import pytest

from llm_server.gateway.documents import SECONDS_PER_PDF
from tests.front.dialects.chat_scripts import OVERFLOWS, PNG, SCHEMA, answers, chat_call
from tests.front.dialects.pdfs import page, pdf
from tests.support.waiting import wait_until

BACKEND = {"context": 20_000}
HELLO = {"role": "user", "content": "hello"}
CUT = '{"path": "no'
LINK = "http://files.invalid/a"
PDF = pdf(page("Seven quinces."), page("Two pears."))


def sent(stack, backend, path, **body):
    response = stack.post(path, {"model": "m", "max_tokens": 3, **body})
    assert response.status_code == 200, response.text
    return backend.calls[-1].body


def after_result(stack, backend, *blocks):
    """What the model reads of a tool's result in a Messages request."""
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}]}
    return sent(stack, backend, "/v1/messages", messages=[HELLO, call, result])["messages"][2]["content"]


def document(data):
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}


def readers(stack):
    return [
        child
        for child in psutil.Process(stack.fronts[0].popen.pid).children(True)
        if "pdf_text" in str(child.cmdline())
    ]


def test_a_pdf_in_a_tools_result_is_given_as_its_text(stack, backend):
    assert after_result(stack, backend, document(PDF)) == "Seven quinces.\n\nTwo pears."


def test_a_pdf_is_read_in_responses_and_chat_too(stack, backend):
    file = {"filename": "fruit.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}
    wanted = "[The file 'fruit.pdf'.]\nSeven quinces.\n\nTwo pears."
    items = [{"role": "user", "content": [{"type": "input_file", **file}]}]
    assert sent(stack, backend, "/v1/responses", input=items)["messages"][0]["content"] == wanted
    messages = [{"role": "user", "content": [{"type": "file", "file": file}]}]
    assert sent(stack, backend, "/v1/chat/completions", messages=messages)["messages"][0]["content"] == wanted


def test_a_pdf_is_counted_as_its_text(stack, backend):
    backend.script = lambda call: call.json({"error": {"message": "no such route"}}, 404)
    messages = [{"role": "user", "content": [document(PDF)]}]
    assert stack.post("/v1/messages/count_tokens", {"model": "m", "messages": messages}).json()["input_tokens"] < 20


def test_a_text_file_is_given_as_it_is(stack, backend):
    data = base64.b64encode("\ufeffa,é\r\n".encode()).decode()
    items = [{"role": "user", "content": [{"type": "input_file", "file_data": f"data:text/csv;base64,{data}"}]}]
    assert sent(stack, backend, "/v1/responses", input=items)["messages"][0]["content"] == "a,é\r\n"


@pytest.mark.parametrize(
    "data",
    [pdf(b""), pdf(page("Hush."), password="pw"), PDF[:200], "not base64 é", "/9j/4AAQ"],
    ids=["scanned", "locked", "cut", "no base64", "no text"],
)
def test_a_file_with_no_text_to_read_becomes_a_notice(stack, backend, data):
    assert after_result(stack, backend, document(data)).startswith("[No text could be read")


def test_a_long_pdf_leaves_room_in_the_context(stack, backend):
    text = after_result(stack, backend, document(pdf(*[page("quince " * 1000)] * 20)))
    assert 39_000 < len(text) < 41_000
    assert text.endswith("[The rest of this file was left out.]")


def test_many_copies_of_a_small_pdf_do_not_become_a_huge_prompt(stack, backend):
    text = after_result(stack, backend, *[document(pdf(*[page("quince " * 1000)] * 20))] * 200)
    assert 4_000_000 < len(text) < 4_100_000


@pytest.mark.slow
def test_a_pdf_that_takes_minutes_is_cut_off_once_and_stalls_nobody(stack, backend, background):
    endless = document(pdf(page("First page."), *[page("a") * 100_000] * 40))
    reading = background(after_result, stack, backend, endless)
    (reader,) = wait_until(lambda: readers(stack), "the PDF to be opened")
    wait_until(lambda: reader.rlimit(resource.RLIMIT_CPU)[1] == SECONDS_PER_PDF, "it to limit itself")
    reader.suspend()
    assert stack.chat(stream=False).status_code == 200
    reader.rlimit(resource.RLIMIT_CPU, (3, 3))  # which spares the test the rest
    reader.resume()
    assert (text := reading.result()).startswith("First page.")
    assert text.endswith("[The rest of this file was left out.]")
    assert not readers(stack)
    again = background(after_result, stack, backend, endless)
    wait_until(lambda: again.done() or readers(stack), "the second request")
    assert again.done()


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "source": {"type": "url", "url": LINK}},
        {"type": "image", "source": {"type": "file", "file_id": "f"}},
        {"type": "document", "source": {"type": "url", "url": LINK}},
        {"type": "document", "source": {"type": "file", "file_id": "f"}},
        {"type": "hologram"},
    ],
)
def test_a_block_that_cannot_be_shown_is_refused_only_in_the_newest_message(stack, backend, block):
    message = {"role": "user", "content": [block]}
    assert stack.post("/v1/messages", {"model": "m", "max_tokens": 3, "messages": [message]}).status_code == 400
    assert "was left out" in sent(stack, backend, "/v1/messages", messages=[message, HELLO])["messages"][0]["content"]
    assert "was left out" in after_result(stack, backend, block)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_image", "image_url": LINK},
        {"type": "input_image", "file_id": "f"},
        {"type": "input_file", "file_url": LINK},
        {"type": "input_audio", "audio_url": LINK},
        {"type": "input_video", "video_url": LINK},
    ],
)
def test_a_part_that_cannot_be_shown_is_refused_only_in_the_newest_message(stack, backend, part):
    message = {"role": "user", "content": [part]}
    assert stack.post("/v1/responses", {"model": "m", "input": [message]}).status_code == 400
    assert "was left out" in sent(stack, backend, "/v1/responses", input=[message, HELLO])["messages"][0]["content"]


@pytest.mark.parametrize("arguments", [CUT, "[1]", '{"a": NaN}', '{"a": "two\nlines"}'])
def test_an_earlier_calls_broken_arguments_become_an_object(stack, backend, arguments):
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": arguments}}
    requests = {
        "/v1/responses": {"input": [{"type": "function_call", "call_id": "a", **call["function"]}, HELLO]},
        "/v1/chat/completions": {"messages": [{"role": "assistant", "tool_calls": [call]}, HELLO]},
    }
    for path, body in requests.items():
        (mended,) = sent(stack, backend, path, **body)["messages"][0]["tool_calls"]
        assert json.loads(mended["function"]["arguments"]) == {"invalid_json": arguments}


def test_a_call_that_was_never_answered_gets_a_result(stack, backend):
    items = [HELLO, {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}, HELLO]
    result = sent(stack, backend, "/v1/responses", input=items)["messages"][2]
    assert result == {"role": "tool", "tool_call_id": "a", "content": "[This call has no result.]"}


def test_a_results_image_becomes_a_notice_for_a_model_that_reads_only_text(stack, backend):
    refusal = {"error": {"message": "m is not a multimodal model"}}
    backend.script = lambda call: call.json(refusal, 400) if PNG in str(call.body) else call.count()
    after_result(
        stack, backend, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    )
    assert "this model cannot take it" in backend.calls[-1].body["messages"][-1]["content"]


def test_a_response_with_automatic_truncation_loses_its_oldest_turns(stack, backend):
    backend.script = lambda call: call.json({"error": OVERFLOWS[0]}, 400) if "Old" in str(call.body) else call.count()
    asked = {
        "model": "m",
        "input": [{"role": "user", "content": "Old."}, {"role": "assistant", "content": "So."}, HELLO],
    }
    assert stack.post("/v1/responses", asked).status_code == 400
    response = stack.post("/v1/responses", asked | {"truncation": "auto"})
    assert backend.calls[-1].body["messages"] == [HELLO]
    assert response.json()["output"][0]["content"][0]["text"]


def test_half_a_character_does_not_reach_the_engine(stack, backend):
    assert after_result(stack, backend, {"type": "text", "text": "cut \ud83d"}) == "cut \ufffd"


def test_items_from_another_server_are_served(stack, backend):
    kinds = ("web_search_call", "mcp_call", "mcp_list_tools", "mcp_approval_response", "computer_call_output", "novel")
    items = [
        {"type": "compaction", "encrypted_content": "gAAAAAB"},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAAB"},
        *({"type": kind, "id": "a"} for kind in kinds),
        {"type": "function_call_output", "output": "Rain"},
        HELLO,
    ]
    (message,) = sent(stack, backend, "/v1/responses", input=items)["messages"]
    assert (
        message["content"] == "[Earlier turns were left out, since another server has compacted them.]\n\nRain\n\nhello"
    )


def test_a_compaction_block_stands_for_the_turns_before_it(stack, backend):
    blocks = [{"type": "compaction", "content": "Quinces."}, {"type": "text", "text": "So."}]
    turns = [{"role": "user", "content": "Old."}, {"role": "assistant", "content": blocks}, HELLO]
    messages = sent(stack, backend, "/v1/messages", system="Be brief.", messages=turns)["messages"]
    summary = "A summary of the conversation so far:\n\nQuinces."
    assert [message["content"] for message in messages] == ["Be brief.", summary, "So.", "hello"]


def test_tools_that_the_history_adds_and_removes(stack, backend):
    added = {"type": "tool_definition", "definition": {"name": "stars", "input_schema": SCHEMA}}
    removed = {"type": "tool_reference", "name": "weather"}
    changes = [{"type": "tool_addition", "tool": added}, {"type": "tool_removal", "tool": removed}]
    tools = [{"name": "weather", "input_schema": SCHEMA}, {"type": "bash_20250124", "name": "bash"}]
    body = sent(stack, backend, "/v1/messages", tools=tools, messages=[HELLO, {"role": "system", "content": changes}])
    assert [tool["function"]["name"] for tool in body["tools"]] == ["bash", "stars"]


def test_a_search_for_tools_and_what_it_found_reach_the_model(stack, backend):
    search = {"type": "tool_search", "execution": "client", "description": "Find one.", "parameters": SCHEMA}
    asked = {"model": "m", "tools": [search], "input": [HELLO]}
    backend.script = answers({"tool_calls": [chat_call("call_a", "tool_search", {"city": "Oslo"})]})
    (call,) = stack.post("/v1/responses", asked).json()["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"city": "Oslo"})

    found = {"type": "namespace", "name": "mcp__sky", "tools": [{"type": "function", "name": "weather"}]}
    asked["input"] += [
        call,
        {"type": "tool_search_output", "call_id": "call_a", "execution": "client", "tools": [found]},
    ]
    backend.script = answers({"tool_calls": [chat_call("call_b", "mcp__sky__weather", {})]})
    (call,) = stack.post("/v1/responses", asked).json()["output"]
    assert (call["namespace"], call["name"]) == ("mcp__sky", "weather")
    body = backend.calls[1].body
    assert [tool["function"]["name"] for tool in body["tools"]] == ["tool_search", "mcp__sky__weather"]
    assert body["messages"][1]["tool_calls"] == [chat_call("call_a", "tool_search", {"city": "Oslo"})]
    assert body["messages"][2]["content"] == "You can now call: mcp__sky__weather."
