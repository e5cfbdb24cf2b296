"""The YAML file, through `llm-server check` where the user would meet it."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from llm_server.cli import main
from llm_server.settings.document import ConfigError
from llm_server.settings.loading import Source, _keys_under
from llm_server.settings.model import Settings
from llm_server.settings.schema import page_text, schema_text

CONFIG = Path(__file__).parents[2] / "config"
EXAMPLE = (CONFIG / "config.example.yml").read_text()
CLEAN = "listen: 127.0.0.1:9000  # café\ncluster:\n  - backend_url: http://gpu1:8000\n    concurrent_gens: 8\n"


def parse(text):
    return Source().parse(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("limits:\n  request_per_minute: 5\n", 2, "limits.request_per_minute: unknown key; did you mean requests_per_"),
        ("cluster:\n- backend_url: a\n  concurent_gens: 1\n", 3, "did you mean concurrent_gens?"),
        ("requests_per_minute: 5\n", 1, "it belongs under limits"),
        ("listen: 1\nfailover: true\nlisten: 2\n", 3, "listen: already set on line 1"),
        ("limits:\n\trequests_per_minute: 5\n", 2, "tab; use spaces"),
        ("cluster:\n- backend_url: a\n  concurrent_gens: many\n", 3, "concurrent_gens: write a whole number"),
        ("cluster:\n- backend_url: a\n  concurrent_gens: 0\n", 3, "greater than or equal to 1"),
        ("cluster:\n- backend_url: a\n  concurrent_gens: true\n", 3, "write a whole number"),
        ("cluster:\n- concurrent_gens: 1\n", 2, "backend_url: this key is required"),
        ("cluster:\n- backend_url: ftp://a\n", 2, "write a URL such as"),
        ("cluster:\n- backend_url: a:1\n- backend_url: http://A:1/v1/\n", 1, "listed twice"),
        ("cluster:\n  backend_url: a\n", 1, "expected a list"),
        ("\nadmin_key: ${NOT_SET_ANYWHERE}\n", 2, "NOT_SET_ANYWHERE is not set"),
        ("cluster:\n- backend_url: a\n  idle_stop: 0\n", 3, "write null to keep the engine running"),
        ("keys:\n- {name: a, key: ${X}}\n", 2, "put quotes around a variable"),
        ("keys:\n- name: a\n", 2, "exactly one of key and key_sha256"),
        ("keys:\n- {name: a, key: k, expires: 2026-13-45}\n", 2, "expires"),
        ("trusted_proxies: [10.0.0.0/8, nginx]\n", 1, "trusted_proxies[1]: write an IP address"),
        ("cors_origins: [*]\n", 1, "put quotes around"),
        ("timeouts:\n  queue: nan\n", 2, "timeouts.queue"),
        ("cluster:\n- backend_url: a\n  chat_template: '{% if %}'\n", 3, "not valid Jinja"),
        ("listen:\n", 1, "has no value"),
        ("cluster:\n- backend_url: a\n  concurrent_gens 2\n  mode: openai\n", 3, "needs a colon"),
        ("cluster:\n- backend_url: a\n  concurrent_gens 2\n\n# note\nfailover: true\n", 3, "needs a colon"),
        ("cluster:\n- backend_url: a\n  concurrent_gens 2", 3, "needs a colon"),
        ("cluster:\n- backend_url: a\n  concurrent_gens:2\n  mode: openai\n", 3, "needs a colon"),
        ("cluster:\n- backend_url: a\n    concurrent_gens 2\n", 3, "needs a colon"),
        ("cluster:\n- backend_url http://a\n  concurrent_gens: 2\n", 2, "needs a colon"),
        ("limits:\n  body_mb 2\n  sockets_per_ip: 1\n", 2, "needs a colon"),
        ("limits:\n  body_mb = 2\nfailover: true\n", 2, "needs a colon"),
        ("failover true\nlisten: 1\n", 1, "needs a colon"),
        ("limits\n  body_mb: 2\n", 1, "needs a colon"),
        ("listen: 1\n  failover: true\n", 2, "check the indentation"),
        ('listen: 1\nadmin_key: "abc\nfailover: true\n', 2, "admin_key: a quote on this line is never closed"),
        ('admin_key: "abc\nfailover: true\nmetrics_key: "def"\n', 1, "admin_key: a quote on this line is never"),
        ("admin_key: 'abc\nkeys:\n- {name: a, key: 'k'}\n", 1, "admin_key: a quote on this line is never closed"),
        ("listen: 1\nbanned: [10.0.0.1, 10.0.0.2\nfailover: true\nlog_format: json\n", 2, "banned: the [ on this"),
        ("keys:\n- {name: a, key: k\n- {name: b, key: l}\n", 2, "the { on this line is never closed"),
        ("banned: [10.0.0.1\n", 1, "the [ on this line is never closed"),
        ('listen: 1\nadmin_key: "\\UFFFFFFFF"\n', 2, "a character that YAML does not allow"),
        ('listen: 1\ndata_dir: "a\\0b"\n', 2, "NUL"),
        ("just some words\n", 1, "expected `key: value` lines"),
    ],
)
def test_a_mistake_is_reported_with_its_line_and_its_fix(run_on, text, line, words):
    result = run_on(text, "check")
    assert result.exit_code == 1
    assert f"config.yml, line {line}: " in result.output
    assert words in result.output


@pytest.mark.parametrize(
    "text", ["admin_key: two secret words\n", "admin_key: [secret\n", "redis_url: x://u:secret@h\n"]
)
def test_an_error_never_repeats_a_secret(run_on, tmp_path, text):
    result = run_on(text, "check")
    assert result.exit_code == 1
    assert "secret" not in result.output.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace("  ", "\u00a0\u00a0"),
        CLEAN.replace(" 8\n", ' "8"\n'),
        CLEAN.replace(" 8\n", " 08"),
        CLEAN.replace("http://gpu1:8000", "\u201cgpu1:8000/v1/\u201d"),
        CLEAN + "log_format: Text",
        f"---\n{CLEAN}limits:\nkeys:\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(raw):
    assert parse(raw).model_dump() == parse(CLEAN).model_dump()


def test_yaml_does_not_guess_at_values(monkeypatch):
    monkeypatch.setenv("SLOTS", "010")
    settings = parse(
        "cluster:\n- &a {backend_url: a, concurrent_gens: '${SLOTS}', models: [1.10, no]}\n- {<<: *a, backend_url: b}\n"
        "admin_key: 00123\nmetrics_key: $${literal}\nfailover: off\nlimits: {requests_per_minute: null}\n"
    )
    assert [(b.concurrent_gens, tuple(b.models)) for b in settings.cluster] == [(10, ("1.10", "no"))] * 2
    assert (settings.admin_key, settings.metrics_key, settings.failover) == ("00123", "${literal}", False)
    assert settings.limits.requests_per_minute is None


def test_a_relative_data_dir_starts_at_the_file(tmp_path):
    assert Source(tmp_path / "config.yml").parse(b"data_dir: ./data").data_dir == tmp_path / "data"


def test_the_flag_wins_over_the_variable_which_wins_over_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Source.find().path is None
    assert CliRunner().invoke(main, ["init"]).exit_code == 0
    assert Source.find().load().cluster[0].backend_url == "http://127.0.0.1:8000"
    assert "exists already" in CliRunner().invoke(main, ["init"]).output
    monkeypatch.setenv("LLM_SERVER_CONFIG", "variable.yml")
    assert (Source.find().path.name, Source.find(Path("flag.yml")).path.name) == ("variable.yml", "flag.yml")


def test_the_page_of_settings_is_current_and_has_every_setting():
    page = (CONFIG.parent / "docs/reference/settings.md").read_text("utf-8")
    assert page == page_text(), "renew it: see settings/schema.py"
    assert [path for path in _keys_under(Settings, ()) if f"\n| `{path[-1]}` |" not in page] == []
    assert re.search(r"\| `lease` \| 1 to 600 \| `10` \| .* \*\*Needs a restart", page)


def test_the_example_loads_with_its_commented_lines_too(monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", EXAMPLE):
        monkeypatch.setenv(name, name.lower())
    assert parse(EXAMPLE).keys == ()
    assert parse(re.sub(r"(?m)^( +)# ", r"\1", EXAMPLE)).keys[0].group == "cs101"


def test_the_schema_is_current_and_accepts_the_example():
    assert (CONFIG / "config.schema.json").read_text() == schema_text(), "renew it: see settings/schema.py"
    schema = json.loads(schema_text())
    jsonschema.validate(yaml.safe_load(EXAMPLE), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"limit": {}}, schema)


def test_probe_tries_redis_and_each_backend(run_on, rig):
    working, missing = rig.backend(), rig.backend(started=False)
    assert run_on(f"cluster: [backend_url: '{working.url}']", "check", "--probe").exit_code == 0
    text = f"redis_url: redis://:pw@127.0.0.1:{missing.port}\ncluster: [backend_url: '{missing.url}']"
    result = run_on(text, "check", "--probe")
    assert (result.exit_code, result.output.count("FAILED"), "pw@" in result.output) == (1, 2, False)


SPLICES = st.sampled_from([*"\t\n\0:-[]{}&*!|>'\"%@`#,?", "<<: ", "&a ", "*a", "${", "!!binary ", "\ufeff", "9" * 5000])


@given(st.lists(st.tuples(st.integers(0, len(EXAMPLE)), st.integers(0, 12), SPLICES | st.text(max_size=4)), max_size=5))
def test_no_damage_to_the_file_gives_a_traceback(edits):
    text = re.sub(r"(?m) +#.*", "", EXAMPLE)
    for position, removed, added in edits:
        position %= len(text)
        text = text[:position] + added + text[position + removed :]
    try:
        assert isinstance(parse(text), Settings)
    except ConfigError as error:
        assert re.match(r"config, line \d+: ", str(error))


def test_anchors_cannot_blow_up():
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for text in (bomb, "a: &a [*a]", "[" * 5000):
        with pytest.raises(ConfigError):
            parse(text)


@pytest.mark.parametrize(
    "value",
    ["|\n    User: \n     \n\n    a\u00a0b\t\n    Bot: \n", "|-\n    Bot: ", '"a\u00a0b "\n', ">\n    a \n    b \n"],
)
def test_a_chat_template_keeps_every_character(value):
    text = f"failover: true \t\ncluster:\n- backend_url: a\n  chat_template: {value}"
    expected = yaml.safe_load(text.replace(" \t\ncluster", "\ncluster"))["cluster"][0]["chat_template"]
    assert parse(text).cluster[0].chat_template == expected


LISTS = """\
listen: 1
cluster:
{0}- backend_url: http://u:secret@a
{0}  name: one
{0}  # a comment on a secret
{0}  concurrent_gens: 2
{0}- backend_url: ${{PATH}}
{0}  name: two
{0}- name: three
{0}  backend_url: c
"""


@pytest.mark.parametrize("indent", ["", "  "])
@pytest.mark.parametrize("instead", ["  ", ""])
@pytest.mark.parametrize("number", [3, 7, 9])
def test_a_missing_dash_is_among_the_lines_that_are_shown(indent, instead, number):
    lines = LISTS.format(indent).split("\n")
    lines[number - 1] = lines[number - 1].replace("- ", instead)
    with pytest.raises(ConfigError) as raised:
        parse("\n".join(lines))
    message = str(raised.value)
    assert f"{number} | {lines[number - 1].partition(':')[0]}: ..." in message
    assert "dash" in message
    assert not re.search("secret|listen|keep one|block|<", message)
