"""Real servers for a site's stores, on loopback, each started once for the tests of a process.

`s3`: MinIO, with its AWS_* variables set here and in `s3.env`; `s3.bucket()` makes a bucket and returns its URL.
`postgres`: the URL of a new database, whose user needs no password. `postgres_server.database()` makes another.
"""

import asyncio
import json
import os
from contextlib import closing, suppress
from unittest.mock import patch
from uuid import uuid4

import asyncpg
import httpx
import pytest
from fsspec.asyn import get_loop

from seatrial.storage import s3 as connection
from tests.deployed.servers import Process, postgresql, reserved_port
from tests.programs import program

KEY, SECRET_KEY = "seatrial-tests", "not-a-real-secret-key"


class S3:
    def __init__(self, url):
        self.url = url
        self.env = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        self.env |= {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}

    def bucket(self):
        with patch.dict(os.environ, self.env):
            connection.filesystem("s3://").call_s3("create_bucket", Bucket=(name := uuid4().hex))
        return f"s3://{name}"

    def keys_without(self, *actions):
        """The variables of a login that may do all but these actions, such as "ListBucket"."""
        from botocore.session import Session

        rules = [("Allow", ["s3:*"]), ("Deny", [f"s3:{each}" for each in actions])]
        statements = [
            {"Effect": effect, "Action": its, "Resource": "arn:aws:s3:::*"} for effect, its in rules
        ]
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET_KEY}
        with closing(Session().create_client("sts", "us-east-1", endpoint_url=self.url, **keys)) as client:
            given = client.assume_role(
                RoleArn="arn:minio:iam:::role/any", RoleSessionName="any", Policy=policy
            )
        names = {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey"}
        names["SESSION_TOKEN"] = "SessionToken"
        return {f"AWS_{name}": given["Credentials"][field] for name, field in names.items()}


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    env = {"PATH": os.defpath, "HOME": str(folder), "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    env |= {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_BROWSER": "off", "CI": "true"}
    with reserved_port() as port:
        server = S3(f"http://127.0.0.1:{port}")

        def is_ready():
            with suppress(httpx.TransportError):
                return httpx.get(f"{server.url}/minio/health/cluster", trust_env=False).is_success

        argv = [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}", "data"]
        process = Process(argv, env, str(folder), folder / "minio.log")
        try:
            process.wait_until(is_ready, "MinIO")
            yield server
        finally:
            process.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server


class Postgres:
    def __init__(self, url):
        self.url = url.replace("+asyncpg", "")

    def query(self, statement, url=None):
        async def ask():
            client = await asyncpg.connect(url or self.url)
            try:
                return await client.fetch(statement)
            finally:
                await client.close()

        return asyncio.run_coroutine_threadsafe(ask(), get_loop()).result()

    def database(self):
        self.query(f"CREATE DATABASE {(name := f'history_{uuid4().hex}')}")
        return f"{self.url.rpartition('/')[0]}/{name}"


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    with postgresql(tmp_path_factory.mktemp("postgres") / "postgres.log") as url:
        yield Postgres(url)


@pytest.fixture
def postgres(postgres_server):
    return postgres_server.database()
