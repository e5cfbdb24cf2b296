"""Decides whether a reply is whole."""

import json


def fault_of(reply, streamed, expected=None, ending="length"):
    """What is wrong with a reply that should run to its `max_tokens`, or None. Without `expected`, any text will do."""
    if reply.status != 200:
        return f"status {reply.status}: {reply.body[:160].decode(errors='replace')}" if reply.status else "no response"
    if not reply.complete:
        return "the connection broke mid-reply"
    payloads = [reply.body]
    if streamed:
        payloads = [line[5:].strip() for line in reply.body.splitlines() if line.startswith(b"data:")]
    marked_end = payloads[-1:] == [b"[DONE]"]
    try:
        events = json.loads(b"[%s]" % b",".join(payloads[:-1] if marked_end else payloads))
        if errors := [event["error"] for event in events if "error" in event]:
            return f"error in the reply: {str(errors[0])[:160]}"
        choices = [choice for event in events for choice in event["choices"]]
        text = "".join(choice["delta" if streamed else "message"].get("content") or "" for choice in choices)
    except (ValueError, KeyError, TypeError):
        return "malformed reply"
    if streamed and not marked_end:
        return "no end marker"
    if not text or (expected is not None and text != expected):
        return "wrong text"
    if [choice["finish_reason"] for choice in choices if choice.get("finish_reason")] != [ending]:
        return "wrong finish reason"
    return None
