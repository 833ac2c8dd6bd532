"""Image digests, and output on Cloud Storage, with credentials from a block."""

import asyncio
import json
from base64 import b64encode
from datetime import UTC, datetime
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import pytest
from prefect.logging import disable_run_logger
from prefect_gcp import GcpCredentials

from seatrial import JsonLines, LogPattern, Site, Test, Threshold, storage
from seatrial.backends.google import Google
from seatrial.backends.registry import pin
from seatrial.engine.images import Images
from seatrial.records.logs import read_log
from seatrial.records.run_record import RunRecord
from seatrial.spec.errors import InfraError
from tests.backends.contract import until
from tests.engine.running import night_of, run_tests, suite_of
from tests.standins.google_auth import TokenServer

IMAGE = "gcr.io/sample/trainer"


@pytest.fixture
def tokens():
    with TokenServer() as server:
        yield server


async def test_googles_token_goes_only_to_googles_registries(registry, tokens):
    google = Google(tokens.credentials, registry.endpoints)
    digest = registry.push("registry.example/open/image:1")
    assert await pin("registry.example/open/image:1", google) == f"registry.example/open/image:1@{digest}"
    registry.push("registry.example/closed:1", private=True)
    with pytest.raises(InfraError, match=r"403.*DENIED.*by digest") as raised:
        await pin("registry.example/closed:1", google)
    assert (raised.value.cause, raised.value.retry, registry.logins) == ("image", False, [])

    digest = registry.push(IMAGE, private=True)
    assert await pin(IMAGE, google) == f"{IMAGE}@{digest}"
    assert registry.logins == [f"oauth2accesstoken:{tokens.issued[0]}"]
    assert await pin(f"{IMAGE}:absent", google) is None
    assert await pin(f"gcr.io/any@{digest}", google) == f"gcr.io/any@{digest}"


@pytest.mark.parametrize("way", ["file", "variable", "helper"])
@pytest.mark.parametrize("asks_for", ["token", "password"])
async def test_another_registry_gets_dockers_login(registry, tmp_path, monkeypatch, way, asks_for):
    google, image = Google(None, registry.endpoints), "registry.example/closed:1"
    digest = registry.push(image, private=True)
    registry.password = "team:a:b" if asks_for == "password" else None
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    config = {"auths": {"other.example": {"auth": b64encode(b"other:secret").decode()}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InfraError, match="docker login"):
        await pin(image, google)

    if way == "helper":
        config["credHelpers"] = {"registry.example": "ours"}
        said = json.dumps({"Username": "team", "Secret": "a:b"})
        (helper := tmp_path / "docker-credential-ours").write_text(
            f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get registry.example' ] && echo '{said}'"
        )
        helper.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    else:
        config["auths"]["registry.example"] = {"auth": b64encode(b"team:a:b").decode()}
    if way == "variable":
        monkeypatch.setenv("DOCKER_AUTH_CONFIG", json.dumps(config))
    else:
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert await pin(image, google) == f"{image}@{digest}"
    assert registry.logins == ["team:a:b"] * (asks_for == "token")


@pytest.fixture
def site(prefect, tokens, registry, gcs, tmp_path):
    GcpCredentials(service_account_info=tokens.key).save("google", overwrite=True)

    def write(targets='{"local": Local()}'):
        endpoints = registry.endpoints | {"storage.googleapis.com": gcs.url}
        source = f"""
            from seatrial import *
            site = Site(name="images", output="{gcs.bucket("out")}/put", gcp_credentials="google",
                        endpoints={endpoints}, targets={targets})
        """
        Path(tmp_path, "site.py").write_text(dedent(source))
        return str(tmp_path / "site.py")

    return write


def test_logs_metrics_and_results_on_cloud_storage(site, gcs):
    upload = f"""python - <<'END'
import gcsfs.core, os
files = gcsfs.core.GCSFileSystem(token="anon", endpoint_url="{gcs.url}")
files.pipe_file(os.environ["GCS_OUTPUT"] + "metrics/a.jsonl", b'{{"step": 1, "loss": 1.5}}')
END
echo speed: 7"""
    metrics = [JsonLines("metrics/*.jsonl"), LogPattern(r"speed: (?P<speed>\d+)")]
    night = run_tests(
        Test(name="t", run=upload, metrics=metrics, checks=[Threshold("loss", at_most=2)]), site=site()
    )
    result = night.results["t"]
    assert (result.verdict, result.metrics, result.warnings) == ("passed", {"loss": 1.5, "speed": 7}, ())
    assert result.log.startswith("gs://out/put/sample/t-")
    assert b"".join(read_log(result.log)).endswith(b"speed: 7\n")
    assert b'"verdict": "passed"' in storage.read(f"{result.output.rstrip('/')}.result.json")


@pytest.mark.slow
async def test_a_nightly_is_waited_for_and_then_never_moves(site, registry, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig_file))
    cluster.add_nodes("v4-8")
    cluster.add_image(IMAGE)
    target = (
        f"GkeCluster(project='p', location='l', name='c', in_cluster=True, namespace={cluster.namespace!r})"
    )
    today, news = datetime.now(UTC).date(), []
    first = Test(name="first", run="true", target="gke", accelerator="v4-8", image=f"{IMAGE}:{{date}}")
    shaky = first.replace(name="shaky", run=f"! mkdir {tmp_path}/mark || exit 1", after=[first])
    missing = first.replace(name="missing", image=f"{IMAGE}:typo")
    flow = suite_of(first, shaky, missing).with_options(retries=1)
    registry.failures.append(503)
    night = asyncio.create_task(night_of(flow, news, site=site(f"{{'gke': {target}}}"), date=today))

    await until(lambda: any("is not pushed yet" in each.detail for each in news), "the wait")
    assert not cluster.list("JobSet")
    pinned = f"{IMAGE}:{today}@{registry.push(f'{IMAGE}:{today}')}"
    await until(lambda: cluster.runs, "the first pod")
    registry.push(f"{IMAGE}:{today}")

    results = (await night).results
    assert [run.image for run in cluster.runs] == [pinned] * 3
    assert (results[shaky.id].image, results[shaky.id].flaky) == (pinned, True)
    assert (results[missing.id].verdict, results[missing.id].cause) == ("error", "image")


async def test_tests_that_wait_for_one_image_share_its_lookups(registry, tokens, tmp_path):
    targets = {"gke": SimpleNamespace(pulls_images=True)}
    site = SimpleNamespace(google=lambda: Google(tokens.credentials, registry.endpoints), targets=targets)
    record = RunRecord(f"{tmp_path}/", "run")
    await record.begin(datetime.now(UTC).date())
    images, test = Images(site, record), Test(name="t", run="true", target="gke", image=f"{IMAGE}:late")
    with disable_run_logger():
        errors = await asyncio.gather(*(images.pinned(test) for _ in range(3)), return_exceptions=True)
    assert [error.cause for error in errors] == ["image"] * 3
    assert len(registry.lookups) == 1


@pytest.mark.parametrize(("names_digests", "pulls"), [(True, 0), (False, 1)])
async def test_a_digest_costs_a_pull_only_where_head_gives_none(registry, names_digests, pulls):
    registry.names_digests, digest = names_digests, registry.push(image := "registry.example/trainer:1")
    assert await pin(image, Site(name="any", endpoints=registry.endpoints).google()) == f"{image}@{digest}"
    assert registry.pulls == pulls
