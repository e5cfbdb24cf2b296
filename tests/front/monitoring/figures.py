"""Reading a stack's figures, and settings that the tests of them share."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import wait_until

ADMIN_KEY = "admin-0123456789-0123456789-0123456789"


def overview(stack, front=0):
    response = stack.get("/admin/api/overview", key=ADMIN_KEY, front=front)
    assert response.status_code == 200, response.text
    return response.json()


def samples(stack, front=0):
    """(name without its prefix, label values in the order of their names) -> value"""
    response = stack.get("/metrics", key=ADMIN_KEY, front=front)
    assert response.status_code == 200, response.text
    return {
        (sample.name.removeprefix("llm_server_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


def once(read, condition):
    """Figures are a second or two behind. Returns the first reading that meets the condition."""
    readings = []

    def is_met():
        readings.append(read())
        return condition(readings[-1])

    try:
        wait_until(is_met, "the figures")
    except AssertionError as error:
        raise AssertionError(f"{error}: {readings[-1:]}") from None
    return readings[-1]
