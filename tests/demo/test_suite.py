from seatrial import Site
from seatrial.demo.suite import demo
from seatrial.demo.train import STEPS
from seatrial.plan.build import make_plan


def test_a_run_that_stops_short_cannot_pass():
    tests = make_plan(demo.definition, Site(name="any"), {}).tests
    assert [check.min_step for test in tests for check in test.checks] == [STEPS, STEPS]
