import re

from hypothesis import example, given
from hypothesis import strategies as st

from seatrial.spec.names import distinct_slug, workload_name

DNS_1035 = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")
# The second kind gives texts that differ only in what a slug drops.
names = st.text(max_size=200) | st.text("aA1-_ é", max_size=4).map(lambda end: "x" * 70 + end)


@given(names, st.integers(1, 999))
@example("", 1)
@example("漢字", 999)
@example("1" * 200, 999)
@example("a" * 23 + "-b", 1)
def test_any_name_gives_valid_ones(name, attempt):
    for label, limit in ((workload_name("run", name, attempt), 39), (distinct_slug(name), 63)):
        assert DNS_1035.fullmatch(label) and len(label) <= limit


@given(st.sets(names, min_size=2, max_size=6))
@example({"a_b", "a-b", "A-B", "a b", "a--b"})
def test_different_names_stay_different(texts):
    assert len({distinct_slug(text) for text in texts}) == len(texts)
    workloads = {workload_name(run, text, attempt) for run in "ab" for text in texts for attempt in (1, 11)}
    assert len(workloads) == 4 * len(texts)


def test_names_never_change_since_a_re_attach_depends_on_them():
    assert distinct_slug("llama2-7b") == "llama2-7b"
    assert workload_name("run", "Llama2 7B", 2) == "llama2-7b-dee0a3869f-2"
