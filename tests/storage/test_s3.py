import os
import sys
from datetime import UTC, datetime, timedelta
from glob import escape

import pytest

from seatrial import JsonLines, LogPattern, PostgresHistory, Site, Test, Threshold, clock, storage
from seatrial.deploy.doctor import examine
from seatrial.records.logs import last_lines
from seatrial.records.retention import prune
from seatrial.storage import parts
from seatrial.storage import s3 as connection
from tests.deployed.servers import reserved_port
from tests.engine.running import night_of, suite_of
from tests.engine.test_edits import again
from tests.storage.test_gcs import append


@pytest.fixture
def bucket(s3):
    return s3.bucket()


def as_another_process(method, url, **arguments):
    """Past whatever s3fs remembers."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return connection.filesystem(url).call_s3(method, Bucket=bucket, Key=key, **arguments)


def test_nothing_that_was_read_or_listed_is_remembered(bucket):
    url = f"{bucket}/run/file"
    for data in (None, b"one", b"three", None):
        if data:
            as_another_process("put_object", url, Body=data)
            with storage.open_file(url) as file:
                assert file.read() == data
        else:
            as_another_process("delete_object", url)
            with pytest.raises(FileNotFoundError), storage.open_file(url):
                pass
        assert (storage.read(url), storage.size(url)) == (data, len(data or b""))
        assert [file.size for file in storage.find(f"{bucket}/run/*")] == ([len(data)] if data else [])


def test_an_upload_replaces_a_file_and_a_page_is_served_as_one(bucket, tmp_path):
    storage.write(url := f"{bucket}/report.html", b"<p>")
    assert as_another_process("head_object", url)["ContentType"] == "text/html"
    (tmp_path / "file").write_bytes(b"newer")
    storage.upload(str(tmp_path / "file"), url)
    assert storage.read(url) == b"newer"


def test_a_glob_finds_what_it_finds_on_a_disk(bucket, tmp_path):
    for root in (bucket, tmp_path):
        for name in ("a/tb/x.json", "b/tb/deep/y.json", "b/other", "b/tb2/z", "b.json", "é [1]+%20/w"):
            storage.write(f"{root}/out/{name}", b"1")
        storage.write(f"{root}/outside", b"1")
    patterns = [
        "",
        "/",
        "/*",
        "/**",
        "/*/tb",
        "/**/*.json",
        "/*.json",
        "/b/tb",
        "/b/other",
        "/[ab]/t?",
        "/no",
    ]
    for pattern in [*patterns, escape("/é [1]+%20/")]:
        there, here = (
            [f.url.removeprefix(str(r)) for f in storage.find(f"{r}/out{pattern}")]
            for r in (bucket, tmp_path)
        )
        assert there == here and bool(there) == (pattern != "/no"), pattern
    assert abs(storage.find(f"{bucket}/outside")[0].modified - datetime.now(UTC)) < timedelta(minutes=10)


def test_a_folder_is_listed_and_removed_page_by_page_and_its_neighbours_stay(bucket, monkeypatch):
    for name in ("run/a", "run/b", "run/c/d", "run.logs/a", "runner"):
        storage.write(f"{bucket}/{name}", b"1")
    call = connection.filesystem(bucket).call_s3
    monkeypatch.setattr(
        connection.filesystem(bucket),
        "call_s3",
        lambda method, **given: call(method, **given, **{"MaxKeys": 2} if "Prefix" in given else {}),
    )
    storage.remove_folder(f"{bucket}/run")
    assert [file.url for file in storage.find(bucket)] == [f"{bucket}/run.logs/a", f"{bucket}/runner"]


def test_parts_are_joined_from_any_offset_and_never_replaced(bucket):
    growing = parts.GrowingFile(url := f"{bucket}/run [1] é/log")
    append(url, b"one\n", b"two\n")
    append(f"{url}.masks", b"other")
    assert (b"".join(growing.chunks()), list(growing.chunks())) == (b"one\ntwo\n", [])
    append(url, b"three\n")
    assert b"".join(growing.chunks()) == b"three\n"
    for start in (0, 3, 14, 20, -7, -99):
        assert b"".join(parts.chunks(url, start)) == b"one\ntwo\nthree\n"[start:]
    assert parts.sizes(f"{bucket}/run [1] é/") == {url: 14, f"{url}.masks": 5}
    with pytest.raises(FileExistsError):
        parts.append({url: parts.Part(4, b"other")})
    storage.remove(f"{url}/{4:015}")
    with pytest.raises(OSError, match="lost its part at byte 4"):
        list(parts.chunks(url))


@pytest.mark.parametrize("fault", ["bucket", "key", "no key", "package", "server"])
def test_trouble_is_never_taken_for_an_absent_file(bucket, monkeypatch, fault):
    calls = [
        storage.read,
        storage.find,
        storage.remove_folder,
        parts.size,
        lambda url: storage.find(f"{url}/*/x"),
    ]
    calls.append(lambda url: storage.write(url, b""))
    with reserved_port() as port:
        if fault == "bucket":
            bucket, message = f"{bucket}-not", "does not exist"
        elif fault == "key":
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-key")
            message = "signature"
        elif fault == "no key":
            monkeypatch.delenv("AWS_ACCESS_KEY_ID")
            message = "set AWS_ACCESS_KEY_ID"
        elif fault == "package":
            monkeypatch.setenv("AWS_PROFILE", "not-connected-yet")
            monkeypatch.setitem(sys.modules, "s3fs", None)
            message = r"seatrial\[s3\]"
        else:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
            monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
            message = "Could not connect"
        for call in calls:
            with pytest.raises(OSError, match=message) as raised:
                call(f"{bucket}/file")
            assert not isinstance(raised.value, FileNotFoundError)


def site_file(folder, output):
    fields = f"name='lab', output={output!r}, history=PostgresHistory(secret='HISTORY_URL')"
    (file := folder / "lab.py").write_text(
        f"from seatrial import PostgresHistory, Site\nsite = Site({fields})"
    )
    return str(file)


async def test_a_run_and_its_retry_on_s3_and_postgres(prefect, bucket, postgres, tmp_path, monkeypatch):
    monkeypatch.setenv("HISTORY_URL", postgres)
    monkeypatch.setenv("SEATRIAL_SITE", site_file(tmp_path, f"{bucket}/out"))
    upload = "import sys; from seatrial.storage import write; write(sys.argv[1], sys.argv[2].encode())"
    setup = f"""python -c '{upload}' ${{SEATRIAL_OUTPUT}}m.jsonl '{{"step": 1, "accuracy": 0.9}}'"""
    run = f"echo $SEATRIAL_RUN_NAME >> {tmp_path}/ran; echo loss 2 ${{HISTORY_URL:-withheld}}"
    sources = [LogPattern(r"loss (?P<loss>\S+)"), JsonLines("*.jsonl")]
    checks = [Threshold("loss", at_most=3), Threshold("accuracy", at_least=0.5)]
    good = Test(name="good", setup=setup, run=run, metrics=sources, checks=checks)
    first = await night_of(suite_of(good, Test(name="bad", run="exit 1")))
    assert first.verdicts == {"good": "passed", "bad": "failed"}
    assert last_lines(first.results["good"].log, 1) == ["loss 2 withheld"]
    state, _ = await again(prefect, first.id, good, Test(name="bad", run="echo mended"))
    assert state.is_completed() and len((tmp_path / "ran").read_text().split()) == 1
    site = Site(name="lab", output=f"{bucket}/out", history=PostgresHistory(secret="HISTORY_URL"))
    stored = site.open_history().read(since=first.results["good"].date)
    assert [(each.id, each.verdict, each.attempts) for each in stored] == [
        ("good", "passed", 1),
        ("bad", "passed", 2),
    ]
    assert [each.problem for each in await examine(site, [], has_server=False)] == [None, None]
    assert not storage.find(f"{bucket}/out/records/doctor-*")
    site.output_retention = timedelta(days=7)
    clock.current.set(clock.SYSTEM._replace(now=lambda: clock.SYSTEM.now() + timedelta(8)))
    await night_of(suite_of(Test(name="bad", run="true")))
    assert list(prune(site, dry_run=False)) == [stored[1].output]
    assert [parts.size(each.log) > 0 for each in stored] == [True, False]


@pytest.mark.parametrize(
    "action",
    ["ListBucket", *(pytest.param(f"{verb}Object", marks=pytest.mark.slow) for verb in ("Put", "Get"))],
)
async def test_a_bucket_that_refuses_stops_a_run_before_its_tests(prefect, s3, bucket, tmp_path, action):
    os.environ.update(s3.keys_without(action))
    (file := tmp_path / "lab.py").write_text(
        f"from seatrial import Site\nsite = Site(name='lab', output={bucket!r})"
    )
    night = await night_of(suite_of(Test(name="t", run=f"touch {tmp_path}/ran")), site=str(file))
    assert "Access Denied" in night.state.message and not (tmp_path / "ran").exists()
    output, _ = await examine(Site(name="lab", output=bucket), [], has_server=False)
    assert output.problem


def test_a_folder_that_may_not_be_emptied_is_an_error(s3, bucket):
    storage.write(f"{bucket}/run/file", b"1")
    os.environ.update(s3.keys_without("DeleteObject"))
    with pytest.raises(PermissionError):
        storage.remove_folder(f"{bucket}/run/")
