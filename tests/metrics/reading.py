from seatrial import Evidence
from seatrial.judge import checks as checking


def read_source(source, **fields):
    return source.read(Evidence(**fields))


def judge(checks, readings, **fields):
    results = [checking.judge(check, Evidence(readings=readings, **fields)) for check in checks]
    return results + checking.unasked_failures(results, readings)
