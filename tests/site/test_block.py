import asyncio
import json
import traceback
from datetime import timedelta
from types import SimpleNamespace

import pytest
from prefect.blocks.system import Secret
from prefect.client.schemas.actions import BlockDocumentUpdate
from prefect_gcp import GcpCredentials

from seatrial import BadInput, GkeCluster, GpuVms, Local, Site, TpuVms
from seatrial.site.block import load_site, lost_fields
from seatrial.spec.errors import InfraError
from seatrial.spec.target import Target
from tests.standins.google_auth import TokenServer


def test_a_saved_site_loads_as_it_was(prefect):
    cluster = GkeCluster(project="some-project", location="us-east5", name="c")
    site = Site(name="saved", targets={"here": Local(), "there": cluster}, output="gs://bucket/out")
    site.save("saved", overwrite=True)
    loaded = asyncio.run(load_site("saved"))
    assert (loaded.targets, loaded.output_root) == (site.targets, "gs://bucket/out/")


def test_a_bad_edit_in_the_ui_is_refused_on_load(prefect):
    id = Site(name="edited").save("edited", overwrite=True)
    prefect.update_block_document(id, BlockDocumentUpdate(data={"targets": {"local": {"kind": "lokal"}}}))
    with pytest.raises(BadInput, match=r"site 'edited': targets\.local.*edit the block"):
        asyncio.run(load_site("edited"))
    with pytest.raises(BadInput, match="no site block 'editde'; did you mean 'edited'"):
        asyncio.run(load_site("editde"))


def test_every_field_has_help():
    assert all(field.get("description") for field in Site.model_json_schema()["properties"].values())


@pytest.mark.parametrize("field", ["image_timeout", "janitor_grace", "output_retention"])
def test_a_duration_is_taken_with_units_and_the_advised_fix_works(field):
    for text in ("36h", " 1D 12H\n", "1.5d", "2160m", "P1DT12H"):
        assert getattr(Site(name="any", **{field: text}), field) == timedelta(hours=36)
    with pytest.raises(ValueError, match="no unit; add one, as in 2160m"):
        Site(name="any", **{field: "2160"})


def test_any_field_is_lost_if_absent_unless_the_form_leaves_it_out_when_empty():
    schema = SimpleNamespace(fields=Site.model_json_schema())
    whole = Site(name="any", accelerators=[{"name": "own", "chips": 1}]).model_dump(mode="json")

    def lost(data):
        return lost_fields(SimpleNamespace(data=data, block_schema=schema))

    for name in Site.model_fields:
        may_be_empty = whole[name] is None or isinstance(whole[name], list)
        assert lost({key: whole[key] for key in whole if key != name}) == [name] * (not may_be_empty)
    del whole["accelerators"][0]["node_selector"]
    assert lost(whole) == ["accelerators.0.node_selector"]


def test_secrets_come_from_blocks_or_the_environment(prefect, monkeypatch):
    Secret(value="from-a-block").save("held", overwrite=True)
    monkeypatch.setenv("PLAIN", "from-the-environment")
    monkeypatch.setenv("SHORT", "1")
    site = Site(name="any", secrets={"HELD": "held", "LOST": "lost"})
    assert [asyncio.run(site.load_secret(name)) for name in ("HELD", "PLAIN")] == [
        "from-a-block",
        "from-the-environment",
    ]
    for name, message in {"LOST": "create the Secret block 'lost'", "SHORT": "4 characters"}.items():
        with pytest.raises(BadInput, match=message):
            asyncio.run(site.load_secret(name))


def test_a_site_file_with_a_mistake(tmp_path):
    file = tmp_path / "prod.py"
    file.write_text("from seatrial import Site\nsite = Site(name='prod', ouput='x', output='az://bucket')\n")
    with pytest.raises(BadInput) as raised:
        asyncio.run(load_site(str(file)))
    assert [problem.split(": ")[:2] for problem in raised.value.problems] == [
        [f"{file}:2", "output"],
        [f"{file}:2", "ouput"],
    ]


def test_a_target_that_no_package_registers_is_refused():
    class Mainframe(Target):
        kind: str = "mainframe"

    for target in (Mainframe(), {"kind": "mainframe"}):
        with pytest.raises(ValueError, match="no installed package has a target of kind 'mainframe'"):
            Site(name="any", targets={"old": target})


def test_the_schema_of_the_block_has_the_fields_of_each_target():
    definitions = Site.model_json_schema()["definitions"]
    for target in (Local, GkeCluster, TpuVms, GpuVms):
        assert definitions[target.__name__]["properties"].keys() == target.model_fields.keys()


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    """Makes a token server's key the default credentials, and returns the key's file."""

    def log_in(tokens):
        (key := tmp_path / "key.json").write_text(json.dumps(tokens.key))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
        return key

    return log_in


@pytest.mark.parametrize("source", ["default", "block", "empty block"])
async def test_gke_knows_a_service_account_by_its_email(prefect, log_in, source):
    with TokenServer() as tokens:
        log_in(tokens)
        name = None if source == "default" else f"scopes-{source.replace(' ', '-')}"
        if name:
            info = tokens.key if source == "block" else None
            await GcpCredentials(service_account_info=info).save(name, overwrite=True)
        token = await Site(name="any", gcp_credentials=name).google().token()
        assert tokens.users[token] == tokens.key["client_email"]


def test_a_refused_login_is_named_at_once_and_an_outage_is_left_to_gcsfs(log_in):
    with TokenServer() as tokens:
        log_in(tokens)
        tokens.fail(400, "Reauthentication is needed")
        with pytest.raises(OSError, match=r"application-default login.*Reauthentication is needed"):
            Site(name="any").gcs_options()
    assert not Site(name="any").gcs_options()["token"].valid


async def test_an_empty_block_on_a_machine_with_no_login_says_how_to_log_in(prefect, log_in):
    with TokenServer() as tokens:
        key = log_in(tokens)
        await GcpCredentials().save("no-login", overwrite=True)
    key.unlink()
    with pytest.raises(InfraError, match="application-default login"):
        await Site(name="any", gcp_credentials="no-login").google().token()


@pytest.mark.parametrize("token", ["hf_AbCdEfGhIjKl", "0123456789abcdef0123", '{"private_key": "abc"}'])
async def test_a_token_in_place_of_the_name_of_a_block_is_never_repeated(prefect, token):
    site = Site(name="any", secrets={"TOKEN": token}, gcp_credentials=token)
    with pytest.raises(BadInput, match=r"secret TOKEN is missing.*Secret block") as secret:
        await site.load_secret("TOKEN")
    with pytest.raises(InfraError, match="GcpCredentials block") as credentials:
        await site.google().token()
    with pytest.raises(ValueError, match="notify") as notify:
        Site(name="any", notify={"*": token})
    for raised in (secret, credentials, notify):
        assert token not in "".join(traceback.format_exception(raised.value))
