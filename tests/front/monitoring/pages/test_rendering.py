"""The chat page shows what the model wrote. All cases share one page, and are judged by what can be seen on it."""

# ruff: noqa: RUF001

import pytest

from tests.front.monitoring.pages.conftest import watched_page
from tests.front.monitoring.pages.test_chat import replying, say
from tests.support.browser import button, clipboard, expect, visible_text

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def shared_page(browser, site, _shared):
    with watched_page(browser, site, _shared[1].wait_ready().url) as page:
        page.goto("", wait_until="networkidle")
        yield page


@pytest.fixture
def shown(shared_page, backend):
    """Has the model write a text, and returns the reply's element."""

    def shown(*pieces):
        backend.script = replying(*pieces)
        button(shared_page, "New chat").click()
        say(shared_page, "hi")
        expect(button(shared_page, "Copy reply")).to_be_visible()
        return shared_page.locator(".assistant")

    return shown


AS_WRITTEN = [
    *(
        "1024.",
        "123456789. items",
        "3) c\n2) b\n1) a",
        "1. a\n1. b\n7. c",
        "+ 5",
        "-",
        "#",
        ">= 5 is fine",
        ">>> x = 1",
    ),
    *("2*3*4 = 24", "2**10 is 1024 and 3**2", "2*x + 3*y", "(a+b)*(c+d)*(e)", "面积是长*宽*高", "f(*args, **kwargs)"),
    *("__init__.py", 'if __name__ == "__main__"', "snake_case_name and _private", "Fill in ____ and ____"),
    *("COUNT(*) or COUNT(*)", "src/*.py and lib/*.js", "*.py, *.js", "**/*.py and **/*.js", "int *p = a*b;"),
    *("10~~20 or 30~~40", "~5 to ~6", "好的~~谢谢~~"),
    *(
        r"C:\Users\_me\.config\*.txt",
        r"\\server\share",
        r"¯\_(ツ)_/¯",
        r"^\d+\.\d+\[x\]$",
        r"see \[1\]",
        r"s/\(.*\)/\1/",
    ),
    *("$5 and $10", "$123 - $234", "$5-$10", "R$ 12,29 ou R$ 15,83", "$HOME/$USER", "$10K flat, 20% off at $8K"),
    *("Write &lt; or &amp;", "List<String> and <div>x</div>", "<!-- note -->", "a<br>b", "LON:DGE :smile:"),
    *("handlers[0](event)", "calls[0]()", "[1]: https://example.org/a", "Fact [1].\n[1]: https://example.org/a"),
    *("+ [x] done", "a[^1]\n[^1]: note", "Total\n===", "curl x \\\n-H y"),
    *(r"$\notacommand{x_1} * y_2$", r"\(\frac{a}{b", r"$\href{https://example.org}{x}$", r"\boxed{a_1 * b_2}"),
    "> " * 45 + "deep",
]


@pytest.mark.parametrize("text", AS_WRITTEN, ids=lambda text: ascii(text[:30]))
def test_what_only_looks_like_markup_stays_as_it_was_written(shown, text):
    assert visible_text(shown(text)).split() == text.split()


MARKUP = [
    ("**多喝水：**每天", "多喝水：每天", "strong", ["多喝水："]),
    ("这是**“重点”**内容，用Python**很好**", "这是“重点”内容，用Python很好", "strong", ["“重点”", "很好"]),
    ("**중요(必)**입니다", "중요(必)입니다", "strong", ["중요(必)"]),
    ("**Step one:**go, **A**pple", "Step one:go, Apple", "strong", ["Step one:", "A"]),
    ("**$1.50** or **$4**", "$1.50 or $4", "strong", ["$1.50", "$4"]),
    ("**2*3*4** and **`a`**.", "2*3*4 and a.", "strong", ["2*3*4", "a"]),
    (
        '*one*, _two_ (*three*) "*four.*" ***five***',
        'one, two (three) "four." five',
        "em",
        ["one", "two", "three", "four.", "five"],
    ),
    ("~~old~~ new", "old new", "s", ["old"]),
    (r"my\_long\_name costs \$5 \*", "my_long_name costs $5 *", "p", None),
    ("- a\n  - b\n- c", "• a • b • c", "ul ul", None),
    ("> a\n>\n> b", "a b", "blockquote", None),
    ("见https://example.org/a_b，然后", "见https://example.org/a_b，然后", "a", ["https://example.org/a_b"]),
    ("(https://example.org/a_(b)).", "(https://example.org/a_(b)).", "a", ["https://example.org/a_(b)"]),
    ("|a|b|\n|-|-|\n|`x|y`|z<br>w|", "a b x|y z w", "td", ["x|y", "z w"]),
    ("|a|b|\n|-|-|\n|$5|$6|", "a b $5 $6", "td", ["$5", "$6"]),
    ("|a|b|\n|-|-|\n|1|2|3|", "a b 1 2 3", "td", ["1", "2", "3"]),
    (r"`^\[M_(\d+)\]$` and `$a$`", r"^\[M_(\d+)\]$ and $a$", "code", None),
    ("```md\nA\n```py\nb\n```\nC\n```\nD", "md Copy A ```py b ``` C D", "pre", ["A ```py b ``` C"]),
    ("1. Run:\n\n   ```sh\n   a <b>\n   ```", "1. Run: sh Copy a <b>", "li pre", ["a <b>"]),
    ("Use `</think>` to end it.", "Use </think> to end it.", "code", None),
    ("The tag </think> ends it.", "The tag </think> ends it.", "p", None),
]


@pytest.mark.parametrize(("text", "seen", "tag", "marked"), MARKUP, ids=[ascii(case[0][:30]) for case in MARKUP])
def test_markup_is_applied_and_loses_no_word(shown, text, seen, tag, marked):
    reply = shown(text)
    assert visible_text(reply).split() == seen.split()
    found = [" ".join(visible_text(each).split()) for each in reply.locator(tag).all()]
    assert found == marked if marked else found


FORMULAS = [
    (r"So $a_1 * b_2$ and \(x^2\).", 2, "a1b2x2"),
    (r"$ x $ or $ y^2 $, $2x$", 3, "xy2"),
    (r"Pay $\$0.60$ now", 1, "$0.60"),
    (r"$50% + x$", 1, "50%+x"),
    ("Then\n$$\na\n- b\n\n= c\n$$\nholds", 1, "abc"),
    ("1. So\n   \\[\n   \\frac{a}{b}\n   \\]", 1, "ab"),
    ("\\begin{align*}\na &= 1 \\\\\nb &= 2\n\\end{align*}", 1, "ab12"),
    (r"$$\vec{v} = \begin{pmatrix} 1 \\ 2 \\ 3 \\ 4 \end{pmatrix}$$", 1, "v1234"),
    ("|p|q|\n|-|-|\n|$|x|$|$P(a|b)$|", 2, "xPab"),
]


@pytest.mark.parametrize(("text", "count", "symbols"), FORMULAS, ids=[ascii(case[0][:30]) for case in FORMULAS])
def test_latex_is_drawn(shown, text, count, symbols):
    reply = shown(text)
    expect(reply.locator(".katex")).to_have_count(count)
    seen = visible_text(reply)
    assert set(symbols) <= set(seen)
    assert not set("\\_^{") & set(seen)


def test_the_fonts_of_formulas_come_from_this_server(shown):
    loaded = "async () => [...await document.fonts.ready].filter(f => f.status == 'loaded').map(f => f.family)"
    assert "KaTeX_Math" in shown("$x$").page.evaluate(loaded)


def test_lines_keep_their_indentation(shown):
    assert shown("def f():\n    return  1").inner_text() == "def f():\n    return  1"


def test_a_long_code_block_is_one_and_is_copied_whole(shown):
    code = "\n\n".join(f"line_{number} = {number}" for number in range(4000))
    reply = shown(f"```py\n{code[:40_000]}", f"{code[40_000:]}\n```")
    button(reply, "Copy code").click()
    assert clipboard(reply.page) == code


@pytest.mark.parametrize("text", ["Hm.\n</think>\n\nFour.", "Hm.</think>Four.", "[THINK]Hm.[/THINK]Four."])
def test_reasoning_is_folded_whether_or_not_it_has_its_opening_tag(shown, text):
    turn = shown(text[:2], text[2:]).page.locator(".turn")
    assert visible_text(turn).split()[:3] == ["hi", "Reasoning", "Four."]
    expect(turn.locator(".reasoning p")).to_have_text("Hm.")
