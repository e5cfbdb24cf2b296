import pytest

from tests.scheduler.by_hand import ByHand


@pytest.fixture
def queue():
    return ByHand()
