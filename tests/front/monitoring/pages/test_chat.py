"""The public page and its chat, in headless Chromium."""

import re
import signal
import threading

import pytest

from tests.front.monitoring.pages.conftest import watched_page
from tests.support.browser import MARKUP, PHONE, button, clipboard, expect, page_width, visible_text
from tests.support.on_demand import Journal
from tests.support.scripted import counting
from tests.support.terminal import paste
from tests.support.waiting import wait_until

pytestmark = pytest.mark.large

MEMBER_KEY = "member-'0123456789"
LONG = "hf.co/unsloth/Qwen3-Coder-30B-A3B-Instruct-1M-GGUF-with-an-even-longer-name:Q"
MODELS = ["m", MARKUP, f"{LONG}4_K_M", f"{LONG}8_0"]
BACKEND = {"models": (*MODELS, "members-only")}
SETTINGS = {
    "auth_required": False,
    "default_model": "m",
    "anonymous_models": MODELS,
    "keys": [
        {"name": "member", "key": MEMBER_KEY, "priority": 1},
        {"name": "frugal", "key": "frugal-key", "tokens_per_day": 1},
        {"name": "hasty", "key": "hasty-key", "limits": {"requests_per_minute": 1}},
    ],
}
CODE = 'if a < b:\n    print("<b>")'
DOCUMENT = f"""# Title

Some **bold** and `code`, and a [link](https://example.org/a).

| Name | Size |
|---|--:|
| one | 1 |

3. third
4. fourth

```python
{CODE}
```
"""


@pytest.fixture
def chat(page):
    page.goto("")
    expect(page.locator("#model-name")).to_have_text("m")
    return page


def box(page):
    return page.get_by_label("Message", exact=True)


def say(page, text):
    box(page).fill(text)
    page.keyboard.press("Enter")


def use_key(page, key):
    if not page.get_by_label("API key").is_visible():
        page.locator("#show-key").click()
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def replying(*pieces, finish="stop"):
    """A script. A piece is text, a delta's fields, or an event to wait for."""

    def script(call):
        call.send("", role="assistant")
        for piece in pieces:
            if isinstance(piece, threading.Event):
                call.wait(piece)
            else:
                call.send(piece) if isinstance(piece, str) else call.send(**piece)
        call.send(finish=finish)
        call.end()

    return script


def sent(backend):
    return [message["content"].strip() for message in backend.calls[-1].body["messages"]]


def wait_for_the_end(page):
    expect(button(page, "Send")).to_be_enabled()


def test_markdown_tables_and_code_are_rendered_and_code_is_copied(chat, backend):
    backend.script = replying(DOCUMENT)
    say(chat, "hi")
    reply = chat.locator(".assistant")
    expect(reply.get_by_role("heading")).to_have_text("Title")
    expect(reply.locator("strong")).to_have_text("bold")
    expect(reply.get_by_role("link")).to_have_attribute("href", "https://example.org/a")
    expect(reply.get_by_role("cell")).to_have_text(["one", "1"])
    expect(reply.get_by_role("cell").last).to_have_css("text-align", "right")
    assert visible_text(reply.locator("ol")) == "3. third 4. fourth"
    button(chat, "Copy code").click()
    assert clipboard(chat) == CODE
    button(chat, "Copy reply").click()
    assert clipboard(chat) == DOCUMENT


def test_a_reply_that_is_rendered_as_it_streams_looks_like_one_that_is_rendered_whole(chat, backend):
    text, go_on = DOCUMENT * 3 + "The end.", threading.Event()

    def trickle(call):
        for start in range(0, len(text), 7):
            call.send(text[start : start + 7])
            call.wait(seconds=0.04)
        replying(go_on)(call)

    backend.script = trickle
    say(chat, "hi")
    reply = chat.locator(".assistant")
    expect(reply.locator("> p:not(.plain)").last).to_have_text("The end.")
    expect(reply.locator("table")).to_have_count(3)
    while_streaming = reply.inner_html()
    go_on.set()
    wait_for_the_end(chat)
    chat.reload()
    expect(reply.locator("table")).to_have_count(3)
    assert reply.inner_html() == while_streaming


def test_a_reply_is_shown_as_it_is_where_the_libraries_are_missing(chat, backend):
    chat.route("**/vendor/**", lambda route: route.abort())
    chat.reload()
    backend.script = replying(DOCUMENT)
    say(chat, "hi")
    expect(chat.locator(".assistant")).to_have_text(DOCUMENT)


def test_a_reply_can_run_no_script_and_load_nothing(chat, backend):
    tricks = "[a](javascript:alert(1)) [b](admin) ![c](https://example.org/c.png) <script>alert(1)</script>"
    backend.script = replying(f"**{MARKUP}** {tricks}")
    chat.get_by_label("Model", exact=True).select_option(MARKUP)
    say(chat, MARKUP)
    expect(chat.locator(".assistant a")).to_have_text(["[Image: c]"])
    expect(chat.locator(".message")).to_contain_text([MARKUP, MARKUP])
    expect(chat.locator("#models")).to_contain_text(MARKUP)
    expect(chat.locator("main img, main b, main script")).to_have_count(0)


@pytest.mark.parametrize(
    "pieces",
    [[{"reasoning_content": "Let me see."}, "Four."], ["<think>Let me", " see.</think>\n\nFour."]],
    ids=["apart", "in the text"],
)
def test_reasoning_is_folded_and_is_not_sent_back(chat, backend, pieces):
    go_on = threading.Event()
    backend.script = replying(pieces[0], go_on, pieces[1])
    say(chat, "2+2?")
    expect(chat.locator(".reasoning p")).to_be_hidden()
    chat.get_by_text("Reasoning", exact=True).click()
    go_on.set()
    expect(chat.locator(".assistant")).to_have_text("Four.")
    wait_for_the_end(chat)
    expect(chat.get_by_text("Let me see.")).to_be_visible()
    say(chat, "Sure?")
    wait_until(lambda: len(backend.calls) == 2)
    assert sent(backend) == ["2+2?", "Four.", "Sure?"]


def test_right_to_left_text_reads_from_the_right(chat, backend):
    hebrew = "שלום world עולם!"
    backend.script = replying(f"{hebrew}\n\nEnglish.\n\n- {hebrew}\n\n- {hebrew}\n\n```\n{hebrew}\n```")
    box(chat).fill(hebrew)
    expect(box(chat)).to_have_css("direction", "rtl")
    chat.keyboard.press("Enter")
    expect(chat.locator(".assistant pre")).to_have_css("direction", "ltr")
    expect(chat.locator(".message.user")).to_have_css("direction", "rtl")
    expect(chat.locator(".assistant > p").first).to_have_css("direction", "rtl")
    expect(chat.locator(".assistant > p").last).to_have_css("direction", "ltr")
    expect(chat.locator(".assistant ul")).to_have_css("direction", "rtl")


def test_a_reload_keeps_the_conversation_the_model_and_the_draft(chat, backend):
    chat.get_by_label("Model", exact=True).select_option(MODELS[3])
    say(chat, "first")
    expect(button(chat, "Copy reply")).to_be_visible()
    box(chat).fill("second")
    chat.reload()
    expect(chat.locator(".message")).to_have_text(["first", counting(3)])
    expect(chat.get_by_label("Model", exact=True)).to_have_value(MODELS[3])
    button(chat, "Send").click()
    expect(chat.locator(".assistant")).to_have_count(2)
    assert sent(backend) == ["first", "0 1 2", "second"]
    assert backend.calls[-1].body["model"] == MODELS[3]
    button(chat, "New chat").click()
    chat.reload()
    expect(chat.locator("#log")).to_contain_text("Ask something")


def test_a_reply_that_a_reload_cut_says_so(chat, release):
    say(chat, "hi")
    expect(chat.locator(".assistant")).to_have_text("0")
    chat.reload()
    expect(chat.locator(".assistant")).to_have_text("0")
    expect(chat.locator(".ending")).to_have_text("This reply is incomplete. The page was reloaded.")


def test_a_message_that_fails_while_the_box_holds_a_draft_is_kept_and_can_be_sent_again(chat, backend):
    go_on = threading.Event()
    backend.script = lambda call: (call.wait(go_on), call.json({"error": {"message": f"No {MARKUP}"}}, 400))
    say(chat, "keep this")
    box(chat).fill("a draft")
    go_on.set()
    expect(chat.get_by_role("alert")).to_have_text(f"Not answered. The model refused this message: No {MARKUP}")
    backend.forget()
    button(chat, "Try again").click()
    expect(chat.locator(".message")).to_have_text(["keep this", counting(3)])
    expect(box(chat)).to_have_value("a draft")
    assert sent(backend) == ["keep this"]


def breaking(text):
    def script(call):
        call.send(text)
        call.write(b'data: {"error": {"message": "CUDA out of memory", "code": 500}}\n\n')
        call.end(marker=False)

    return script


def test_trying_again_keeps_the_partial_reply_until_a_better_one_comes(chat, backend):
    backend.script = replying("A long beginning", finish="length")
    say(chat, "hi")
    for script, note in (
        (lambda call: call.json({"error": {"message": "No."}}, 400), "No."),
        (breaking("A"), "failed"),
    ):
        expect(button(chat, "Try again")).to_be_visible()
        backend.script = script
        button(chat, "Try again").click()
        expect(chat.locator(".ending")).to_contain_text(note)
        assert visible_text(chat.locator(".assistant")) == "A long beginning"
    backend.script = replying(threading.Event())
    button(chat, "Try again").click()
    expect(chat.locator("#progress")).to_have_text("The model is reading your message…")
    assert visible_text(chat.locator(".assistant")) == "A long beginning"
    chat.reload()
    expect(chat.locator(".assistant")).to_have_text("A long beginning")
    backend.script = replying("Short")
    button(chat, "Try again").click()
    expect(chat.locator(".assistant")).to_have_text("Short")


def test_an_older_turn_is_tried_again_in_its_place_and_sees_only_what_came_before(chat, backend):
    for question, backend.script in (("a", replying("A")), ("b", replying("B", finish="length")), ("c", replying("C"))):
        say(chat, question)
        expect(chat.locator(".assistant").last).to_have_text(question.upper())
        wait_for_the_end(chat)
    backend.script = replying("Better")
    button(chat, "Try again").click()
    expect(chat.locator(".message")).to_have_text(["a", "A", "b", "Better", "c", "C"])
    assert sent(backend) == ["a", "A", "b"]


def test_without_a_clipboard_api_the_key_is_copied_and_never_shown(chat):
    use_key(chat, "frugal-key")
    expect(chat.locator("#example")).to_contain_text("Bearer")
    chat.evaluate("() => { navigator.clipboard.writeText = undefined }")  # as on plain HTTP
    button(chat, "Copy command").click()
    assert "Bearer frugal-key'" in clipboard(chat)
    chat.locator("#example").select_text()
    assert "Bearer ••••" in visible_text(chat.locator("#example"))


def test_where_a_key_is_optional_a_mistyped_one_is_refused(chat):
    use_key(chat, MEMBER_KEY[:-1])
    expect(chat.locator("#key-error")).to_contain_text("This API key is not valid.")
    use_key(chat, "")
    expect(chat.locator("#key-form")).to_be_hidden()


def test_a_stopped_model_is_not_busy_and_one_that_cannot_load_says_so(browser, rig, tmp_path):
    journal = Journal(tmp_path)
    broken = journal.entry("broken", start=["false"], devices=["gpu1"])
    url = rig.stack(journal.entry("idle"), broken, default_model="idle").url
    with watched_page(browser, url, url) as page:
        page.goto(url)
        expect(page.locator("#state")).to_have_text("Loads on demand")
        page.get_by_label("Model", exact=True).select_option("broken")
        say(page, "hi")
        expect(page.get_by_role("alert")).to_contain_text("This model could not be loaded. Choose another")
        expect(page.locator("#state")).to_have_text("Cannot load")
        assert "broken Cannot load" in " ".join(visible_text(page.locator("#models")).split())


def test_an_estimate_that_has_passed_is_withdrawn(chat, stack, backend, background, release):
    for _ in range(2):
        background(lambda: stack.chat(key=MEMBER_KEY, stream=True).text)
    wait_until(lambda: len(backend.open_calls) == 2)
    say(chat, "mine")
    expect(chat.locator("#progress")).to_contain_text("in line. About")
    expect(chat.locator("#progress")).to_have_text("You are number 1 in line.")


def test_a_double_click_on_send_sends_once_and_stops_nothing(chat, backend, release):
    box(chat).fill("hi")
    button(chat, "Send").dblclick()
    expect(chat.locator(".assistant")).to_have_text("0")
    release.set()
    expect(chat.locator(".message")).to_have_text(["hi", counting(3)])
    assert len(backend.calls) == 1


def test_a_model_that_goes_away_stays_chosen_and_the_page_says_so(chat, backend, change_settings):
    change_settings(anonymous_models=MODELS[1:])
    expect(chat.locator("#model-note")).to_contain_text("m is not available just now.")
    expect(chat.get_by_label("Model", exact=True)).to_have_value("m")
    change_settings(anonymous_models=MODELS, default_model=MODELS[2])
    expect(chat.locator("#model-note")).to_be_hidden()
    say(chat, "hi")
    expect(chat.locator(".assistant")).to_be_visible()
    assert backend.calls[0].body["model"] == "m"


def test_the_place_in_line_shows_until_the_slot_is_granted(chat, stack, backend, background):
    others, mine = threading.Event(), threading.Event()
    backend.script = lambda call: (call.wait(mine if call.text == "mine" else others), call.count())
    for _ in range(3):
        background(lambda: stack.chat(key=MEMBER_KEY, stream=True).text)  # at a priority that is not paused for it
    stack.wait_for_waiting(1)
    expect(chat.locator("#state")).to_have_text("Busy")
    say(chat, "mine")
    expect(chat.locator("#progress")).to_contain_text(re.compile(r"You are number [12] in line\. About \d+ s"))
    others.set()
    expect(chat.locator("#progress")).to_have_text("The model is reading your message…")
    mine.set()
    expect(chat.locator(".assistant")).to_have_text(counting(3))
    expect(chat.locator("#progress")).to_be_empty()


def test_a_dead_engine_is_not_shown_as_a_short_line(chat, backend):
    backend.stop()
    try:
        say(chat, "hi")
        expect(chat.locator("#progress")).to_have_text("The model is down. Waiting for it to come back…")
    finally:
        backend.start()
    expect(chat.locator(".assistant")).to_have_text(counting(3))


def test_stop_frees_the_slot_keeps_the_text_and_says_so(chat, backend, release):
    say(chat, "hi")
    expect(chat.locator(".assistant")).to_have_text("0")
    button(chat, "Stop").click()
    wait_until(lambda: not backend.open_calls, "the backend to be hung up on")
    expect(chat.locator(".message")).to_have_text(["hi", "0"])
    expect(chat.locator(".ending")).to_have_text("You stopped this reply.")


def test_each_way_in_which_a_reply_falls_short_is_named(chat, backend):
    endings = [
        (replying("Cut", finish="length"), "This reply was cut off, at the length limit."),
        (replying({"reasoning_content": "Hm"}, finish="length"), "cut off while it was still reasoning"),
        (replying(" "), "The model sent an empty reply."),
        (breaking("Half"), "This reply is incomplete. The model failed."),
    ]
    for number, (backend.script, note) in enumerate(endings):
        say(chat, f"message {number}")
        expect(chat.locator(".turn").nth(number).locator(".ending")).to_contain_text(note)
    backend.script = replying("Whole")
    say(chat, "last")
    expect(chat.locator(".turn").nth(4).locator("footer")).to_be_visible()
    expect(chat.locator(".ending")).to_have_count(4)
    assert sent(backend) == ["message 0", "Cut", "message 3", "Half", "last"]


def test_a_connection_that_goes_silent_is_given_up(chat, stack, release):
    say(chat, "hi")
    expect(chat.locator("#progress")).to_have_text("Generating…")
    stack.fronts[0].signal_group(signal.SIGSTOP)
    try:
        expect(chat.locator(".ending")).to_contain_text("incomplete. The connection to the server was lost.")
    finally:
        stack.fronts[0].signal_group(signal.SIGCONT)
    expect(chat.locator("#progress")).to_be_empty()


def test_a_key_opens_more_models(chat, backend):
    expect(chat.locator("#model option")).to_have_count(len(MODELS))
    use_key(chat, MEMBER_KEY)
    chat.get_by_label("Model", exact=True).select_option("members-only")
    say(chat, "hi")
    expect(chat.locator(".assistant")).to_have_text(counting(3))
    assert backend.calls[0].body["model"] == "members-only"


def test_a_newcomer_on_a_phone_is_asked_for_the_key_first_and_no_error_outlasts_it(page, change_settings):
    change_settings(auth_required=True)
    page.set_viewport_size(PHONE)
    page.goto("")
    expect(page.get_by_label("API key")).to_be_in_viewport(ratio=1)
    say(page, "hi")
    expect(page.get_by_role("alert")).to_contain_text("This server needs an API key.")
    use_key(page, "wrong")
    expect(page.locator("#key-error")).to_have_text("This API key is not valid.")
    use_key(page, MEMBER_KEY)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.locator(".message")).to_have_text(["hi", counting(3)])


def test_the_copied_command_runs_as_it_is_pasted(page, backend, change_settings):
    change_settings(auth_required=True)
    page.goto("")
    expect(page.locator("#example")).to_contain_text("YOUR_KEY")
    expect(page.locator("#example-note")).to_contain_text("in place of YOUR_KEY")
    use_key(page, MEMBER_KEY)
    page.get_by_label("Model", exact=True).select_option(MARKUP)
    expect(page.locator("#example")).to_contain_text("onerror")
    button(page, "Copy command").click()
    assert counting(3) in paste(clipboard(page))
    assert backend.calls[0].body["model"] == MARKUP


@pytest.mark.parametrize(
    ("key", "told"),
    [
        # Midnight UTC, in the browser's own zone.
        ("frugal-key", r"Your allowance is used up\. It starts again at (\d+ \w+, )?05:30\."),
        ("hasty-key", r"You are sending messages too quickly\. Try again in \d+ s\."),
    ],
)
def test_errors_speak_to_a_visitor_in_local_time(chat, stack, key, told):
    use_key(chat, key)
    expect(button(chat, "Change key")).to_be_visible()
    wait_until(lambda: stack.chat(key=key).status_code == 429, "the limit to be reached")
    say(chat, "hi")
    expect(chat.get_by_role("alert")).to_have_text(re.compile(rf"^Not answered\. {told}$"))


def test_a_banned_visitor_is_told_so(chat, change_settings):
    change_settings(banned=["127.0.0.1"])
    say(chat, "hi")
    expect(chat.get_by_role("alert")).to_contain_text("The admin has banned you")


def test_on_a_phone_a_long_model_name_shows_whole_and_nothing_overflows(chat, backend):
    chat.set_viewport_size(PHONE)
    backend.script = replying(DOCUMENT.replace("one", "wide" * 30).replace("print", "long" * 30))
    chat.get_by_label("Model", exact=True).select_option(MODELS[3])
    say(chat, "hi" * 100)
    expect(chat.locator(".assistant table")).to_be_visible()
    expect(chat.locator("#model-name")).to_have_text(MODELS[3])
    for name in ("#picker", "#log"):
        assert chat.locator(name).evaluate("node => node.scrollWidth - node.clientWidth") == 0
    assert page_width(chat) == PHONE["width"]


def test_the_page_also_works_at_the_root(page, stack, backend):
    backend.script = replying("**bold**")
    page.goto(stack.url)
    say(page, "hi")
    expect(page.locator(".assistant strong")).to_have_text("bold")
