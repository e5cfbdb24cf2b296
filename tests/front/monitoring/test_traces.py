"""Spans, as a collector gets them, and `traceparent` on its way from a client to an engine."""

import gzip
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from llm_server.protocol.trace_context import trace_headers
from llm_server.telemetry.traces import are_spans_wanted
from tests.support import batches
from tests.support.clients import events, text_of
from tests.support.installs import python_env
from tests.support.processes import Process
from tests.support.scripted import counting
from tests.support.waiting import free_port, wait_until

SECRET, KEY = "the plans for the surprise party", "ann-0123456789-0123456789"
CLIENT_SPAN = "00f067aa0ba902b7"
ERROR = 2


def parent(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{CLIENT_SPAN}-{flags}", "tracestate": "lab=7"}


class Sink(ThreadingHTTPServer):
    """Takes OTLP over HTTP, and keeps it."""

    def __init__(self):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(handler):
                data = handler.rfile.read(int(handler.headers["Content-Length"]))
                self.bodies.append(gzip.decompress(data) if handler.headers["Content-Encoding"] else data)
                self.headers = handler.headers
                handler.send_response(200)
                handler.send_header("Content-Length", "0")
                handler.end_headers()

            def log_message(handler, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.bodies, self.url = [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def spans(self):
        return [
            SimpleNamespace(
                **{name: getattr(span, name).hex() for name in ("trace_id", "span_id", "parent_span_id")},
                name=span.name,
                start=span.start_time_unix_nano / 1e9,
                end=span.end_time_unix_nano / 1e9,
                status=span.status.code,
                attributes=values_of(span.attributes),
                resource=values_of(group.resource.attributes),
            )
            for body in list(self.bodies)
            for group in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def trace(self, number):
        """The request's span, and its children in the order of their start."""

        def own():
            return [span for span in self.spans() if int(span.trace_id, 16) == number]

        wait_until(lambda: any(span.parent_span_id == CLIENT_SPAN for span in own()), "the request's span")
        (request,) = [span for span in own() if span.parent_span_id == CLIENT_SPAN]
        children = sorted((span for span in own() if span != request), key=lambda span: span.start)
        assert {span.parent_span_id for span in children} <= {request.span_id}
        return request, children


def values_of(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def traced(rig, endpoint, *backends, **variables):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"EXPORTER_OTLP_ENDPOINT": endpoint, "BSP_SCHEDULE_DELAY": "50", **variables}.items():
            patch.setenv(f"OTEL_{name}", value)
        return rig.stack(*backends, slots=1, keys=[{"name": "ann", "key": KEY}])


@pytest.fixture(scope="module")
def sink():
    with Sink() as sink:
        yield sink
        sink.shutdown()


@pytest.fixture(scope="module")
def _shared(module_rig, sink):
    backend = module_rig.backend()
    return backend, traced(module_rig, sink.url, backend, EXPORTER_OTLP_HEADERS="x-team=physics")


def test_a_request_is_a_span_and_its_wait_and_attempt_are_children(stack, backend, sink, release, background):
    first = stack.chat(key=KEY, stream=True, max_tokens=3)
    second = background(lambda: stack.chat(SECRET, key=KEY, headers=parent(1), stream=True, max_tokens=5))
    stack.wait_for_waiting(1)
    release.set()
    assert [text_of(events(each)) for each in (first, second.result())] == [counting(3), counting(5)]
    request, (wait, attempt) = sink.trace(1)
    assert (request.name, wait.name, attempt.name, request.status) == ("chat m", "wait slot", "attempt", 0)
    assert request.start - 0.01 < wait.start < wait.end <= attempt.start + 1e-6 < attempt.end < request.end + 0.01
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.request.max_tokens": 5,
        "gen_ai.usage.output_tokens": 5,
        "llm_server.request.id": second.result().headers["X-Request-Id"],
        "llm_server.client": "key:ann",
    }
    assert expected.items() <= request.attributes.items()
    assert (request.resource["service.name"], sink.headers["x-team"]) == ("llm-server", "physics")
    sent = backend.calls[-1].headers
    assert (sent["traceparent"], sent["tracestate"]) == (f"00-{1:032x}-{attempt.span_id}-01", "lab=7")


def test_a_batchs_line_that_is_tried_again_is_no_failed_request(stack, backend, sink):
    backend.script = lambda call: call.json({}, 529) if len(backend.calls) == 1 else call.count()
    client = stack.openai(KEY)
    batch = batches.ended(client, batches.start(client, [batches.chat_line(0)]))

    def tries():
        found = [span.status for span in sink.spans() if span.attributes.get("llm_server.batch") == batch.id]
        return len(found) == 2 and found

    assert wait_until(tries, "a span for each try") == [0, 0]


def test_each_attempt_has_a_span_and_none_has_what_was_said(stack, backend, sink):
    def script(call):
        if len(backend.calls) == 1:
            call.send(SECRET)
            return call.reset()
        return call.json({"error": {"message": f"cannot do {SECRET}", "code": SECRET}}, 500)

    backend.script = script
    assert "error" in stack.chat(SECRET, key=KEY, headers=parent(2), stream=True).text
    request, children = sink.trace(2)
    attempts = [span for span in children if span.name == "attempt"]
    assert [span.span_id for span in attempts] == [call.headers["traceparent"].split("-")[2] for call in backend.calls]
    assert (len(attempts) > 1, {span.status for span in (request, *attempts)}) == (True, {ERROR})
    assert not any(text.encode() in body for body in sink.bodies for text in (SECRET, KEY))


def test_a_refusal_is_a_span_and_what_the_client_does_not_sample_is_none(stack, backend, sink):
    assert stack.chat(key=KEY, headers=parent(3, "00")).ok
    assert stack.chat(key="wrong", headers=parent(4)).status_code == 401
    request, children = sink.trace(4)
    assert (request.attributes["http.response.status_code"], request.status, children) == (401, 0, [])
    assert backend.calls[0].headers["traceparent"].startswith(f"00-{3:032x}-")
    assert 3 not in {int(span.trace_id, 16) for span in sink.spans()}


@pytest.mark.parametrize(
    ("number", "path", "body"),
    [
        (5, "/v1/messages", {"model": "m", "max_tokens": 2, "messages": [{"role": "user", "content": "hi"}]}),
        (6, "/v1/responses", {"model": "m", "input": "hi", "max_output_tokens": 16}),
        (7, "/v1/responses", {"model": "m", "input": "hi", "max_output_tokens": 16, "background": True}),
    ],
)
def test_every_dialect_joins_its_clients_trace(stack, sink, number, path, body):
    assert stack.post(path, body, key=KEY, headers=parent(number)).ok
    assert sink.trace(number)[0].name == "chat m"


def test_without_a_collector_the_header_passes_as_it_is_but_not_to_a_third_party(rig):
    own, hosted = rig.backend(), rig.backend(["theirs"])
    stack = rig.stack(own, {"backend_url": hosted.url, "hosted": True, "concurrent_gens": 1}, slots=1)
    for model, headers in (("m", parent(8)), ("m", {}), ("theirs", parent(8))):
        assert stack.chat(model=model, headers=headers).ok
    sent = [call.headers["traceparent"] for call in (*own.calls, *hosted.calls)]
    assert sent == [parent(8)["traceparent"], None, None]


@pytest.mark.slow
def test_a_collector_that_never_answers_holds_up_no_request_and_no_stop(rig):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        patient = {"EXPORTER_OTLP_TIMEOUT": "600", "BSP_MAX_QUEUE_SIZE": "4", "BSP_MAX_EXPORT_BATCH_SIZE": "2"}
        stack = traced(rig, f"http://127.0.0.1:{deaf.getsockname()[1]}", rig.backend(), **patient)
        assert all(stack.chat(key=KEY).ok for _ in range(20))
        assert stack.fronts[0].terminate(timeout=20) == 0
    assert "dropping" not in stack.logs.lower()


@pytest.mark.large
@pytest.mark.timeout(600)
def test_a_real_collector_takes_the_spans_and_passes_them_on(rig, sink, tmp_path):
    (rotel,) = python_env("rotel", "rotel==0.0.1a15").glob("lib/*/site-packages/rotel/rotel-agent")
    port = free_port()
    addresses = "--otlp-http-endpoint", f"127.0.0.1:{port}", "--otlp-grpc-endpoint", f"127.0.0.1:{free_port()}"
    onward = "--otlp-exporter-endpoint", sink.url, "--otlp-exporter-protocol", "http"
    collector = Process(
        [rotel, "start", *addresses, *onward, "--otel-resource-attributes", "via=rotel"], tmp_path / "log"
    )
    try:
        stack = traced(rig, f"http://127.0.0.1:{port}", rig.backend(), SERVICE_NAME="physics-llm")
        assert stack.chat(key=KEY, headers=parent(9)).ok
        request, children = sink.trace(9)
    finally:
        collector.kill()
    assert (request.name, children[-1].name) == ("chat m", "attempt")
    assert {"service.name": "physics-llm", "via": "rotel"}.items() <= request.resource.items()


@pytest.mark.parametrize(
    ("variables", "is_wanted", "warns"),
    [
        ({}, False, False),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "x"}, True, False),
        ({"TRACES_EXPORTER": "otlp"}, True, False),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "SDK_DISABLED": "TRUE"}, False, False),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "TRACES_EXPORTER": "none"}, False, False),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "EXPORTER_OTLP_PROTOCOL": "grpc"}, False, True),
    ],
)
def test_the_standard_variables_switch_it_on(monkeypatch, caplog, variables, is_wanted, warns):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert (are_spans_wanted(), "No traces are sent" in caplog.text) == (is_wanted, warns)


def test_a_malformed_header_is_dropped():
    good = parent(1)["traceparent"]
    for bad in (None, "", good.upper() + "A", good + "\r\nX: y", parent(0)["traceparent"], "ff" + good[2:]):
        assert trace_headers(bad, "lab=7") == {}
    for bad in (None, "a=b\r\nX: y", "a=" + "b" * 600):
        assert trace_headers(good, bad) == {"traceparent": good}
