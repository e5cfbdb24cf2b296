"""Room in a cache, on a clock that the test drives. A token is 4 bytes, and is taken to be read in 0.1 ms."""

import pytest

from llm_server.protocol.usage import Usage
from llm_server.scheduler import events
from llm_server.scheduler.backends import Cache, CacheCounts

OPENING = 5000
CACHE = Cache(100_000)  # it holds two sessions of 40,000 tokens


def prompt(*parts, opening="tools"):
    """Each part is a name and the length at which it ends."""
    prefixes, chain = [(opening, OPENING)], opening
    for name, end in parts:
        chain += name
        prefixes += [(f"{chain} {size}", size) for size in range(prefixes[-1][1] + 1000, end + 1, 1000)]
    sizes = {"opening_bytes": 4 * OPENING, "prompt_tokens": prefixes[-1][1], "most_reply_tokens": 100}
    return {"prefixes": [(digest, 4 * tokens) for digest, tokens in prefixes], **sizes}


def send(queue, account, *parts, **fields):
    return queue.submit(account, **prompt(*parts or [(account, 40_000)]) | {"pausable": ""} | fields)


def end(queue, job, calls_tool=True, times=1, seconds=None):
    tokens = queue.scheduler.jobs[job].job.prompt_tokens * times
    return queue.tell(events.Ended(job, Usage(tokens, 100), seconds, calls_tool))


def is_running(queue, job):
    return bool(queue.scheduler.jobs[job].backend)


@pytest.fixture
def full(queue):
    """Ann is in a tool call, Bob's turn runs, and Cy is in line. Returns the last two jobs."""
    queue.backend("one", slots=8, cache=CACHE)
    ann, bob = send(queue, "ann"), send(queue, "bob")
    end(queue, ann)
    return bob, send(queue, "cy")


def test_a_session_keeps_its_room_through_a_tool_call(queue, full):
    queue.wait(10)
    assert queue.scheduler.place_of(full[1], queue.now)[:3] == (1, "cache", {"cache": pytest.approx(10)})
    assert is_running(queue, send(queue, "ann", ("ann", 40_000), ("result", 42_000)))
    assert not is_running(queue, full[1])


def test_the_hold_is_bounded_and_shorter_on_an_engine_that_has_nothing_to_do(queue, full):
    queue.wait(22)
    assert queue.last(events.Start).waits == {"cache": pytest.approx(20, abs=1)}
    for job in full:
        end(queue, job)
    send(queue, "di")
    queue.wait(6)
    assert queue.last(events.Start).waits == {"cache": pytest.approx(4, abs=1)}


def test_a_reply_without_a_tool_call_frees_its_room_unless_its_agent_has_come_straight_back(queue):
    queue.backend("one", slots=8, cache=CACHE)
    send(queue, "bob")
    end(queue, send(queue, "ann"), calls_tool=False)
    cy = send(queue, "cy")
    assert is_running(queue, cy)
    end(queue, cy, calls_tool=False)
    end(queue, send(queue, "cy", ("cy", 40_000), ("result", 41_000)), calls_tool=False)
    assert not is_running(queue, send(queue, "di"))


@pytest.mark.parametrize(
    ("account", "parts", "goes_on"),
    [
        ("ann", [("ann", 36_000), ("edited", 41_000)], True),
        ("ann", [("ann", 40_000)], True),
        ("ann", [("summary", 20_000)], False),
        ("ann", [("ann", 8000), ("a sub-agent's task", 30_000)], False),
        ("eve", [("ann", 40_000), ("result", 41_000)], False),
    ],
    ids=["an edited end", "the same again", "compaction", "a sub-agent", "another person with the same text"],
)
def test_which_prompts_are_a_sessions_next_turn(queue, full, account, parts, goes_on):
    assert is_running(queue, send(queue, account, *parts)) == goes_on


def test_a_short_chat_passes_the_line(queue, full):
    assert is_running(queue, queue.submit("di", prompt_tokens=500, most_reply_tokens=10**5))


@pytest.mark.parametrize(("openings", "running"), [("aaaaaa", 6), ("abcdef", 4)], ids=["shared", "salted"])
def test_an_opening_counts_once_only_where_it_is_shared(queue, openings, running):
    queue.backend("one", slots=8, cache=CACHE)
    for number, opening in enumerate(openings):
        queue.submit(str(number), **prompt((str(number), 19_000), opening=opening))
    assert len(queue.running()) == running


def test_true_sizes_are_learnt_from_usage(queue):
    queue.backend("one", slots=8, cache=CACHE)
    end(queue, send(queue, "ann", ("ann", 25_000)), times=3)
    send(queue, "ann", ("ann", 25_000), ("result", 26_000))
    assert not is_running(queue, send(queue, "bob", ("bob", 25_000)))


def test_a_higher_priority_takes_held_room_at_once(queue, full):
    assert is_running(queue, send(queue, "urgent", priority=1))
    assert not is_running(queue, full[1])


def test_a_higher_priority_has_a_running_reply_paused_for_its_room(queue):
    queue.backend("one", slots=8, cache=CACHE)
    send(queue, "ann", pausable="chat")
    bob = send(queue, "bob", pausable="chat")
    urgent = send(queue, "urgent", priority=1)
    assert queue.last(events.Pause).job == bob
    end(queue, bob, calls_tool=False)
    assert is_running(queue, urgent)


def test_a_batch_evicts_no_live_session(queue):
    queue.backend("one", slots=8, cache=CACHE)
    end(queue, send(queue, "ann", ("ann", 39_000)))
    end(queue, send(queue, "ann"), calls_tool=False)
    lines = 0
    while is_running(queue, line := queue.submit("batch", needs={"is_batch": True}, prompt_tokens=1000)):
        end(queue, line)
        lines += 1
    assert lines == pytest.approx(55_000 / 1100, abs=1)
    queue.wait(100)
    assert is_running(queue, line)


def test_a_request_that_is_sent_again_keeps_its_place(queue, full):
    queue.wait(1)
    later = send(queue, "di")
    queue.tell(events.Ended(full[1]))
    queue.wait(1)
    again = send(queue, "cy")
    queue.wait(20)
    assert (is_running(queue, again), is_running(queue, later)) == (True, False)


def test_a_prompt_larger_than_the_cache_gets_its_turn(queue, full):
    queue.tell(events.Ended(full[1]))
    huge = send(queue, "di", ("di", 120_000))
    end(queue, full[0])
    queue.wait(5)
    assert is_running(queue, huge)


def test_a_line_ends_when_its_engine_loses_its_cache(queue, full):
    queue.backend("one", slots=8, cache=CACHE, cache_counts=CacheCounts(80_000, 0))
    queue.backend("one", slots=8, cache=CACHE, cache_counts=CacheCounts(0, 0))
    queue.wait(1)
    assert is_running(queue, full[1])


@pytest.mark.parametrize("other", [{}, {"cache": CACHE}, {"overflow": 5, "hosted": True}])
def test_those_in_line_go_to_any_backend_that_comes_to_have_room(queue, full, other):
    queue.backend("two", **other)
    queue.wait(6)
    assert [job.id for job in queue.running("two")] == [full[1]]


def test_a_share_is_charged_little_for_what_was_cached_though_the_engine_does_not_say(queue):
    queue.backend("one", cache=CACHE)
    end(queue, send(queue, "ann"))
    turn = send(queue, "ann", ("ann", 40_000), ("result", 41_000))
    assert queue.scheduler.jobs[turn].cost(Usage(41_000, 0)) == pytest.approx(4000 + 1000, abs=1)


def test_a_strict_cache_pauses_its_newest_reply_before_it_overflows(queue):
    queue.backend("one", slots=4, cache=Cache(4096, is_strict=True))
    jobs = [queue.submit(name, prompt_tokens=1000, most_reply_tokens=10**5) for name in "abcd"]
    assert queue.accounts() == ["a", "b", "c"]
    assert queue.tell(events.Charged(dict.fromkeys(jobs[:3], Usage(1000, 200)))) == []
    assert queue.tell(events.Charged(dict.fromkeys(jobs[:3], Usage(1000, 300)))) == [events.Pause(jobs[2])]


def test_a_stream_of_short_prompts_cannot_keep_a_long_one_out_of_a_strict_cache(queue):
    queue.backend("one", slots=4, cache=Cache(4096, is_strict=True))
    queue.submit("flood", times=3, prompt_tokens=400, most_reply_tokens=100, pausable="")
    long = queue.submit("ann", prompt_tokens=3400, most_reply_tokens=100)
    for _ in range(3):
        queue.submit("flood", prompt_tokens=400, most_reply_tokens=100, pausable="")
        queue.finish(account="flood")
    assert is_running(queue, long)


def test_nothing_is_held_on_an_engine_that_never_finds_anything(queue):
    queue.backend("one", slots=8, cache=CACHE, cache_counts=CacheCounts(0, 0))
    for _ in range(10):
        end(queue, send(queue, "ann"))
    queue.backend("one", slots=8, cache=CACHE, cache_counts=CacheCounts(400_000, 0))
    assert all(is_running(queue, send(queue, name)) for name in ("bob", "cy", "di"))


def test_a_prompt_that_came_once_does_not_hold_a_batch_up(queue):
    queue.backend("one", slots=8, cache=CACHE)
    end(queue, send(queue, "ann"), calls_tool=False)
    for _ in range(200):
        line = queue.submit("batch", needs={"is_batch": True}, prompt_tokens=1000)
        assert is_running(queue, line)
        end(queue, line)


def test_an_estimate_counts_for_no_more_than_the_context_and_then_gives_way_to_the_engines_count(queue):
    queue.backend("one", slots=8, cache=CACHE, contexts={"chat": 50_000})
    swollen = queue.submit("eve", prompt_tokens=900_000)
    ann, bob = send(queue, "ann"), send(queue, "bob")
    assert (is_running(queue, ann), is_running(queue, bob)) == (True, False)
    queue.tell(events.Charged({swollen: Usage(100, 5)}))
    queue.wait(1)
    assert is_running(queue, bob)


def test_one_clients_text_does_not_resize_anothers(queue):
    queue.backend("one", slots=8, cache=CACHE)
    for number in range(10):
        end(queue, send(queue, "eve", (str(number), 12_000)), calls_tool=False, times=4)
    assert all(is_running(queue, send(queue, name)) for name in ("ann", "bob"))


def test_a_long_prompt_without_hashes_waits_in_line_too(queue, full):
    assert not is_running(queue, queue.submit("eve", prompt_tokens=40_000))


def test_media_do_not_count_as_cached_because_their_text_is(queue):
    queue.backend("one", cache=CACHE)
    end(queue, send(queue, "eve", ("text", 6000), prompt_tokens=60_000))
    again = send(queue, "eve", ("text", 6000), prompt_tokens=60_000)
    assert queue.scheduler.jobs[again].cost(Usage(60_000, 0)) > 45_000


def test_a_client_that_never_answers_its_tool_calls_loses_its_holds(queue):
    queue.backend("one", slots=8, cache=CACHE)
    send(queue, "bob")
    started_at_once = []
    for number in range(7):
        job = send(queue, "extractor", (str(number), 40_000))
        started_at_once.append(is_running(queue, job))
        queue.wait(30)
        end(queue, job)
    assert started_at_once == [True, False, False, False, False, True, True]


def test_an_earlier_lines_pace_says_nothing_of_the_next(queue):
    queue.backend("one", slots=8, cache=CACHE)
    last = [send(queue, str(number)) for number in range(12)][-1]
    for _ in range(9):
        queue.wait(60)
        end(queue, queue.running()[0].id, calls_tool=False)
    assert queue.scheduler.place_of(last, queue.now).seconds == pytest.approx(60)
    while queue.running():
        end(queue, queue.running()[0].id, calls_tool=False)
    last = [send(queue, f"later {number}") for number in range(3)][-1]
    assert queue.scheduler.place_of(last, queue.now).seconds is None
