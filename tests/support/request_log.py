"""What the first front logged about a request."""

import re

from tests.support.waiting import wait_until


def logged(stack, request_id):
    """The fields of its log line, as text."""
    line = wait_until(lambda: re.search(rf"\bid={request_id} .*\n", stack.fronts[0].log), "the request's log line")
    return dict(re.findall(r"(\w+)=(\S+)", line[0]))


def history(stack, request_id):
    """Its entry in the admin's history, as text, with how each attempt ended. The admin's key must be `admin-key`."""

    def entry():
        text = stack.get(f"/admin/api/requests?search={request_id}", key="admin-key").text
        return request_id in text and text

    return wait_until(entry, "the request to be in the history")
