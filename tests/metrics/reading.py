from seatrial import Evidence
from seatrial.judge.checks import check_all


def read_source(source, **fields):
    return source.read(Evidence(**fields))


def judge(checks, readings, **fields):
    return check_all(checks, Evidence(readings=readings, **fields))
