import pytest

from tests.failures.chaos.faults import FAULTS
from tests.failures.chaos.run import run


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_feature_under_overlapping_faults_breaks_no_invariant(tmp_path):
    report = run(tmp_path, seed=7, lease=3, faults=len(FAULTS), requests=1000)
    assert report.shortfalls() == []
    assert report.paused
    assert report.overflowed
    assert len(report.faults) == len(FAULTS)
    assert all(report.replies[kind] for kind in ("whole", "client left", "front killed", "not accepted"))
