"""A backend dies in the middle of a reply."""

import pytest

from tests.failures.audience import Audience
from tests.failures.listeners import DIALECTS, listen
from tests.failures.stories import Engine, Gate, Story, break_once, crash
from tests.support.clients import events, text_of
from tests.support.waiting import wait_until

CHAT_DIALECTS = ("chat", "anthropic", "responses")


@pytest.fixture(scope="module")
def _lone(module_rig):
    engine = Engine().start()
    yield engine, module_rig.stack(engine, slots=2)
    engine.stop()


@pytest.fixture
def lone(_lone):
    """The engine behind `proxy`. Its connections break, but it stays up."""
    _lone[0].forget()
    _lone[0].echoes = False
    return _lone[0]


@pytest.fixture
def proxy(_lone, lone):
    yield _lone[1].wait_ready()
    lone.forget()
    assert listen(_lone[1].url, Story()).endings == ["finish"]  # which also clears the backend of suspicion
    _lone[1].wait_idle()


def in_turn(engine, *replies):
    """Each call gets the next list of deltas or texts. All but the last then break."""
    left = list(replies)

    def script(call):
        if call.text == "Hi":  # the daemon's own trial
            return call.count()
        for delta in left.pop(0):
            call.send(delta) if isinstance(delta, str) else call.send(**delta)
        return call.reset() if left else (call.send(finish="stop"), call.end())

    engine.script = script


def test_six_streams_finish_token_for_token_when_one_of_two_engines_is_killed(rig, engine, background):
    doomed, survivor = engines = engine(), engine()
    stack, gate = rig.stack(*engines, slots=3), Gate(engines)
    audience = Audience(background, stack.url).wait_for_words()
    latecomer = background(listen, stack.url, late := Story())
    stack.wait_for_waiting(1)
    doomed.stop()
    stack.wait_for_waiting(4)
    stack.save(cluster=[{"backend_url": survivor.url, "concurrent_gens": 6}])  # three slots for four requests
    gate.wait_for(6)
    assert not survivor.calls_for(late), "continuations go ahead of waiting work"
    gate.open()
    audience.assert_whole()
    assert latecomer.result().flaws(late) == {}
    assert sorted(call.body["max_tokens"] for call in survivor.calls) == [7] * 3 + [12] * 4
    stack.wait_idle()


def test_streams_wait_for_their_only_engine_to_restart(rig, engine, background):
    only = engine()
    stack, gate = rig.stack(only, slots=6), Gate([only])
    audience = Audience(background, stack.url).wait_for_words()
    only.stop()
    wait_until(lambda: stack.backends_up() == 0, "the backend to be down")
    gate.open()
    only.start()
    audience.assert_whole()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_sees_one_reply_across_two_breaks(proxy, lone, dialect, stream):
    break_once([lone], 3, 8)
    assert listen(proxy.url, story := Story(), dialect, stream).flaws(story) == {}
    is_run_again = not stream and dialect not in ("kobold", "websocket")  # those two always stream inside
    assert [call.body["max_tokens"] for call in lone.calls_for(story)] == ([12] * 3 if is_run_again else [12, 9, 4])


@pytest.mark.parametrize("echoes", [False, True])
@pytest.mark.parametrize("token", [0, 1, 2, 11])
def test_a_break_at_any_token_with_or_without_an_echo(proxy, lone, token, echoes):
    lone.echoes = echoes
    break_once([lone], token)
    for dialect in CHAT_DIALECTS:
        assert listen(proxy.url, story := Story(), dialect).flaws(story) == {}


def test_the_official_anthropic_client_assembles_a_continued_reply(proxy, lone):
    import anthropic

    break_once([lone], 4)
    client, story = anthropic.Anthropic(base_url=proxy.url, api_key="none", max_retries=0), Story()
    with client.messages.stream(model="m", max_tokens=12, messages=[{"role": "user", "content": story.prompt}]) as s:
        message = s.get_final_message()
    assert ([block.text for block in message.content], message.usage.output_tokens) == ([story.text], 12)


@pytest.mark.parametrize(
    ("replies", "prefills", "whole"),
    [
        ([["a", "b", "\n", " "], ["\n ", "c"]], ["ab"], "ab\n c"),
        ([["a", "b.\n"], ["\n", "\n", "c"]], ["ab."], "ab.\n\nc"),
        ([["a", "b", " "], ["ab c"]], ["ab"], "ab c"),  # an echo
        ([[" a", "b"], ["abc"]], [" ab"], " abc"),  # an echo that the template trimmed
        ([["a", "b", "\n"], [" c"]], ["ab"], "ab\n c"),
        ([["\n", "\n"], ["\n\n", "a"]], [None], "\n\na"),
        ([["1"], ["1"], ["1", "1", "0"]], ["1", None], "110"),  # not an echo, though it looks like one
        ([["Hel"], ["Hello"], ["Hel", "lo"]], ["Hel", None], "Hello"),
    ],
)
def test_seams(proxy, lone, replies, prefills, whole):
    in_turn(lone, *replies)
    heard = listen(proxy.url, story := Story())
    assert (heard.text, heard.endings) == (whole, ["finish"])
    lasts = [call.body["messages"][-1] for call in lone.calls_for(story)[1:]]
    assert [last["content"] if last["role"] == "assistant" else None for last in lasts] == prefills


def test_a_doubtful_seam_that_cannot_be_settled_is_an_error(proxy, lone):
    in_turn(lone, ["Hel"], ["Hello"], ["Good", " day"])
    heard = listen(proxy.url, Story())
    assert (heard.text, heard.endings) == ("Hel", ["error"])


def test_a_clients_own_prefill_is_extended(proxy, lone):
    in_turn(lone, [" b", " c"], ["a b c d"])
    messages = [{"role": "user", "content": "go"}, {"role": "assistant", "content": "a"}]
    assert listen(proxy.url, Story(), messages=messages, continue_final_message=True).text == " b c d"
    assert lone.calls[-1].body["messages"][1:] == [{"role": "assistant", "content": "a b c"}]


def test_estimated_usage_covers_the_whole_reply_and_the_clients_own_prompt(proxy, lone):
    in_turn(lone, ["a"])
    prompt_tokens = listen(proxy.url, story := Story()).usage[0]
    in_turn(lone, ["a", "b", "c"], ["d"])
    usage = listen(proxy.url, story).usage
    assert (usage[0], usage[1] >= 4) == (prompt_tokens, True)


def test_a_reply_that_breaks_after_its_last_token_has_its_usage_estimated(proxy, lone):
    in_turn(lone, ["a", "b", {"finish": "stop"}], [])
    heard = listen(proxy.url, Story())
    assert (heard.text, heard.endings, heard.usage[1] >= 2, len(lone.calls)) == ("ab", ["finish"], True, 1)


def test_a_reply_that_has_used_up_its_length_needs_no_second_attempt(proxy, lone):
    in_turn(lone, ["a", "b"], [])
    chunks = list(events(proxy.chat(stream=True, max_tokens=2)))
    assert (text_of(chunks), chunks[-2]["choices"][0]["finish_reason"], len(lone.calls)) == ("ab", "length", 1)


TOOL_CALL = {"tool_calls": [{"index": 0, "id": "1", "type": "function", "function": {"name": "f", "arguments": "{"}}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
OWN_TURN = [{"role": "user", "content": "go"}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    ("dialect", "delta", "fields", "reason"),
    [
        *((dialect, TOOL_CALL, {}, "tool call") for dialect in CHAT_DIALECTS),
        ("chat", "{", {"response_format": {"type": "json_object"}}, "constrained"),
        ("chat", "a", {"guided_regex": "a+"}, "constrained"),
        ("kobold", "a", {"grammar": 'root ::= "a"+'}, "constrained"),
        ("websocket", "{", {"response_format": {"type": "json_object"}}, "constrained"),
        ("completions", "a", {"echo": True}, "constrained"),
        ("chat", "a", {"n": 2}, "several choices"),
        ("completions", "a", {"prompt": ["x", "y"]}, "several choices"),
        ("completions", "a", {"prompt": [1, 2]}, "not a single text"),
        ("chat", "a", {"tools": TOOLS, "tool_choice": "required"}, "must end in a tool call"),
        ("chat", "a", {"messages": OWN_TURN}, "ends in an assistant message"),
    ],
)
def test_where_continuing_would_be_wrong_the_reply_ends_in_an_error(proxy, lone, dialect, delta, fields, reason):
    in_turn(lone, [delta], ["never asked for"])
    heard = listen(proxy.url, Story(), dialect, **fields)
    assert (heard.endings, heard.lost, len(lone.calls)) == (["error"], "", 1)
    assert reason in str(heard.error)


@pytest.mark.parametrize("dialect", ["chat", "completions"])
@pytest.mark.parametrize("fields", [{"stop": "END"}, {"presence_penalty": 1}, {"seed": 1}, {"new_sampler": 1}], ids=str)
def test_a_reply_that_continuing_could_change_is_written_again_and_sent_once(proxy, lone, dialect, fields):
    break_once([lone], 3, 8)
    assert listen(proxy.url, story := Story(), dialect, **fields).flaws(story) == {}
    assert [call.body["max_tokens"] for call in lone.calls_for(story)] == [12] * 3


@pytest.mark.parametrize("dialect", ["chat", "completions"])
def test_a_reply_that_broke_inside_a_token_goes_on_whole(proxy, lone, dialect):
    """vLLM holds back as many characters as its longest stop string has, less one."""
    in_turn(lone, ["one", " tw"], ["one", " two", " three"])
    assert listen(proxy.url, Story(), dialect, stop="END").text == "one two three"


@pytest.mark.parametrize("dialect", ["chat", "completions"])
@pytest.mark.parametrize("again", [["one", " too", " three"], ["one"]], ids=str)
def test_a_reply_that_is_written_again_differently_ends_in_an_error(proxy, lone, dialect, again):
    in_turn(lone, ["one", " two"], again)
    heard = listen(proxy.url, Story(), dialect, frequency_penalty=1)
    assert heard.text == "one two"
    assert heard.endings == ["error"]
    assert "'frequency_penalty'" in heard.error["message"]


@pytest.mark.parametrize(("tokens", "prefill"), [(15, 0), (17, 17)])
def test_a_completion_is_not_given_its_engines_default_length_twice(proxy, lone, tokens, prefill):
    in_turn(lone, ["a"] * tokens, ["a"] * 16)
    listen(proxy.url, story := Story(), "completions", max_tokens=None)
    assert lone.calls[-1].text == story.prompt + "a" * prefill


def test_an_engine_that_cannot_continue_chats_is_not_asked_to(rig, engine):
    unknown = engine(owner="somebody")
    stack = rig.stack(unknown, slots=2)
    break_once([unknown], 3)
    heard = listen(stack.url, story := Story())
    assert (heard.text, heard.endings) == ("".join(story.words[:3]), ["error"])
    assert "known to continue" in heard.error["message"]
    assert listen(stack.url, story := Story(), "completions").flaws(story) == {}

    stack.save(cluster=[{"backend_url": unknown.url, "continues_replies": True}])
    wait_until(lambda: listen(stack.url, story := Story()).flaws(story) == {}, "continues_replies to take effect")

    stack.save(failover=False)
    wait_until(lambda: "failover is off" in str(listen(stack.url, Story()).error), "the setting to take effect")
    assert listen(stack.url, story := Story(), stream=False).flaws(story) == {}


@pytest.mark.parametrize("tokens", [None, 0, 2], ids=["before its headers", "before a token", "after a token"])
def test_a_request_that_crashes_engines_takes_down_two_at_most(rig, engine, tokens):
    """Health checks have left each engine with a kept-alive connection, on which a crash looks like a stale one."""
    engines, poison = [engine() for _ in range(3)], Story()
    stack = rig.stack(*engines, slots=2, timeouts={"outage": 2})

    def die(call):
        call.backend.stop()
        crash(call)

    def die_at_a_token(call, number):
        if call.text == poison.prompt and number == 12 - call.body["max_tokens"] + tokens:
            die(call)

    for each in engines:
        if tokens is None:
            each.script = lambda call, tell=each.script: die(call) if call.text == poison.prompt else tell(call)
        else:
            each.before_token = die_at_a_token
    heard = listen(stack.url, poison)
    assert sorted(len(each.calls_for(poison)) for each in engines) == [0, 1, 1]
    assert heard.text == "".join(poison.words[: 2 * (tokens or 0)])
    assert "backend_failed" in str(heard.error)
    assert listen(stack.url, story := Story()).flaws(story) == {}


def test_a_stream_that_stalls_is_continued(rig, engine):
    stalling, healthy = engines = engine(), engine()
    stack = rig.stack(*engines, slots=1, timeouts={"between_tokens": 1})
    Gate([stalling])
    for _ in range(2):  # one on each engine
        assert listen(stack.url, story := Story()).flaws(story) == {}
    assert 7 in [call.body["max_tokens"] for call in healthy.calls]


def test_attempts_on_one_backend_are_bounded_too(proxy, lone):
    break_once([lone], *range(2, 12))
    heard = listen(proxy.url, story := Story())
    assert (heard.text, heard.endings, len(lone.calls_for(story))) == ("".join(story.words[:6]), ["error"], 5)


def test_a_reply_stops_waiting_for_a_backend_that_comes_back_unable_to_continue_it(rig, engine, background):
    only = engine()
    stack, gate = rig.stack(only, timeouts={"outage": 5, "queue": 60}), Gate([only])
    listening = background(listen, stack.url, Story())
    gate.wait_for(1)
    only.stop()
    stack.wait_for_waiting(1)
    stack.save(cluster=[{"backend_url": only.url, "continues_replies": False}])
    only.start()
    assert "no_backend" in str(listening.result().error)
