from datetime import date

from seatrial import Test
from tests.engine.running import run_flow, suite_of


def test_a_failure_says_what_changed_and_what_its_pair_means(prefect):
    def night(day, code):
        pinned = Test(name="pinned", run="exit $CODE", env={"CODE": 0}, image="pinned")
        stable = pinned.replace(name="stable", env={"CODE": code}, image="stable:{date}", after=[pinned])
        return run_flow(suite_of(pinned, stable), date=date(2026, 1, day)).results["stable"]

    good = night(1, 0)
    assert (good.changes, good.team, good.after) == ((), "testing", ("pinned",))
    assert good.link.endswith(good.run_id)
    assert night(2, 1).changes == (
        "changed since its last pass, on 2026-01-01: the image (stable:2026-01-01 → stable:2026-01-02); "
        "the test's definition",
        "pinned passed with another image, which points to this image's dependencies",
    )
