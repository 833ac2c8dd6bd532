"""A site says where things run and where results go. It loads without Prefect, which is slow to import."""

import asyncio
import os
import re
import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PrivateAttr

from seatrial import storage
from seatrial.backends.base import Backend
from seatrial.backends.local.backend import Local
from seatrial.history.base import History
from seatrial.history.datasets import Datasets
from seatrial.spec.accelerators import Accelerator
from seatrial.spec.base import AnyDuration, Duration, Spec
from seatrial.spec.errors import BadInput, InfraError, explain
from seatrial.spec.masking import MIN_SECRET_LENGTH
from seatrial.spec.rules import Rule
from seatrial.spec.target import AnyTarget, Target
from seatrial.spec.test import Test, Variable

if TYPE_CHECKING:
    from google.auth.credentials import Credentials
    from prefect.blocks.abstract import NotificationBlock

    from seatrial.backends.google import Google

EMBEDDED = "embedded"
Name = Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]{0,38}[a-z0-9])?$")]


def chosen_site(ref: str | None) -> str | None:
    """Return the site's name or path, or None for the embedded site."""
    chosen = ref or os.environ.get("SEATRIAL_SITE")
    return chosen if chosen and chosen != EMBEDDED else None


def is_block(ref: str | None) -> bool:
    return (chosen := chosen_site(ref)) is not None and not chosen.endswith(".py")


@contextmanager
def _loading_block(kind: str, name: str, field: str) -> Iterator[None]:
    """Explain a block that does not load. What may be a secret, typed in place of a name, is never repeated."""
    if not re.fullmatch(r"[a-z0-9-]+", name):
        fix = f"put the value in a {kind} block, and give that block's name"
        raise InfraError(f"what is in {field} cannot be a block's name; {fix}", "config")
    try:
        yield
    except ValueError:
        which = repr(name) if sum(map(str.isdigit, name)) < 6 else f"that is named in {field}"
        raise InfraError(f"a block is not in Prefect; create the {kind} block {which}", "config") from None


def dataset_name(name: str) -> str:
    """Validate a dataset's name. It goes into the text of queries, where BigQuery takes no parameter."""
    if not re.fullmatch(r"\w{1,500}", name, re.ASCII):
        raise BadInput(f"{name!r} is not a dataset's name; use letters, digits and _, without the project")
    return name


def _named_once(accelerators: list[Accelerator]) -> list[Accelerator]:
    names = [each.name for each in accelerators]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]!r} is defined twice; keep one")
    return accelerators


class SqliteHistory(Spec):
    kind: Literal["sqlite"] = "sqlite"
    path: str | None = Field(default=None, description="Default: history.db under $SEATRIAL_HOME.")


class BigQueryHistory(Spec):
    kind: Literal["bigquery"] = "bigquery"
    project: str = Field(pattern=r"^([a-z0-9.-]+:)?[a-z][a-z0-9-]*$")
    dataset: Annotated[str, AfterValidator(dataset_name)] = Field(description="For suites that choose none.")
    prefix: str = Field(default="", pattern=r"^[A-Za-z0-9_]{0,100}$", description="Of every dataset's name.")
    max_gib_billed: int | None = Field(default=None, ge=1, description="By one query. Default: 100.")


class PostgresHistory(Spec):
    kind: Literal["postgres"] = "postgres"
    secret: Variable = Field(description="The name of the secret that holds the database's URL.")


AnyHistory = Annotated[SqliteHistory | PostgresHistory | BigQueryHistory, Field(discriminator="kind")]


class Site(BaseModel):
    """Where Seatrial's tests run, and where their results go."""

    # Each field's docstring is its help in Prefect's form.
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True, use_attribute_docstrings=True)

    name: Name
    """The block's name, and the label on all that this site creates."""
    former_names: list[Name] = Field(default_factory=list)
    """The names that this site had before, whose results it also reads."""
    production: bool = False
    """Whether the schedules of suites and the digest are active. The janitor's always is."""
    output: str | None = Field(default=None, pattern=r"^((gs|s3)://[a-z0-9].*|[^:]+)$")
    """The folder for logs, results and records: a path, or a gs:// or s3:// URL."""
    output_retention: AnyDuration | None = Field(default=None, ge=timedelta(days=1))
    """How long the outputs of attempts stay, such as 90d, and a day at least. Without it, for ever."""
    history: AnyHistory = SqliteHistory()
    """The store of results."""
    targets: dict[str, AnyTarget] = Field(default={"local": Local()})
    """The places where tests run, by name. Each has a `kind`, and may have a `capacity`."""
    accelerators: Annotated[list[Accelerator], AfterValidator(_named_once)] = Field(default_factory=list)
    """Hardware that Seatrial's table lacks, or has in another shape."""
    secrets: dict[str, str] = Field(default_factory=dict)
    """For each secret, the name of the Secret block that holds it. Others come from the environment."""
    notify: dict[str, Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")]] = Field(default_factory=dict)
    """For each team, its notification block, as TYPE/NAME. `*` stands for all other teams."""
    gcp_credentials: str | None = None
    """The name of a GcpCredentials block. Without one, Google's default credentials are used."""
    endpoints: dict[str, str] = Field(default_factory=dict)
    """Another URL for the host of a Google API or a registry, such as a private endpoint."""
    learn_stall_timeout: bool = True
    """Whether a test with no `stall_timeout` gets one from its passes."""
    image_timeout: Duration = timedelta(hours=2)
    """How long to wait for a nightly image that is not pushed yet, such as 2h."""
    janitor_grace: Duration = timedelta(minutes=15)
    """How long the janitor spares a workload after its run has ended, such as 15m."""
    retries: int = Field(default=2, ge=0, le=10)
    """How often a test is tried again after a fault of the infrastructure."""
    rules: list[Rule] = Field(default_factory=list, max_length=200)
    """What lines of a failed log mean. They come before the built-in rules."""
    _from_blocks: dict[str, str] = PrivateAttr(default_factory=dict)  # each secret as it was last loaded
    _file: str | None = PrivateAttr(default=None)  # from which it was loaded, as the user wrote that

    def command(self, name: str, *arguments: str, **options: object) -> str:
        """Return a `seatrial` command for this site, which runs as it is whatever $SEATRIAL_SITE holds."""
        flags = []
        for flag, value in (options | {"site": self._file or self.name}).items():
            if value:
                flags += [f"--{flag}={value}"] if str(value).startswith("-") else [f"--{flag}", str(value)]
        is_like_a_flag = any(each.startswith("-") for each in arguments)
        words = [*flags, "--", *arguments] if is_like_a_flag else [*arguments, *flags]
        return shlex.join(["seatrial", name, *words])

    def in_commands(self, message: str) -> str:
        """Return a message in which each quoted `seatrial` command names this site."""
        return re.sub(
            r"`(seatrial (?:(?!--site)[^`])+)`",
            lambda found: f"`{found[1]} --site {shlex.quote(self._file or self.name)}`",
            message,
        )

    @property
    def output_root(self) -> str:
        folder = self.output or str(storage.home() / "output")
        if not storage.is_url(folder):
            folder = str(Path(folder).expanduser().absolute())
        return folder.rstrip("/") + "/"

    @property
    def names_blocks(self) -> bool:
        """Whether the site refers to other blocks, and so needs a Prefect server."""
        return bool(self.secrets or self.notify) or self.connects_by_blocks

    @property
    def connects_by_blocks(self) -> bool:
        """Whether even reading its results or listing its workloads takes a block."""
        return self.reads_by_blocks or any(target.names_blocks for target in self.targets.values())

    @property
    def reads_by_blocks(self) -> bool:
        """Whether reading its results takes a block."""
        return bool(self.gcp_credentials or self.secrets.keys() & self._history_secrets)

    @property
    def _history_secrets(self) -> tuple[str, ...]:
        return (self.history.secret,) if self.history.kind == "postgres" else ()

    def secrets_for(self, test: Test) -> tuple[str, ...]:
        """Return the names of a test's secrets, and of those that its target and the history need."""
        of_target = self.targets[test.target].secrets if test.target in self.targets else ()
        return test.secrets + of_target + self._history_secrets

    def backend(self, target: str | Target) -> Backend:
        """Return a new backend for a target or a target's name. It connects on first use."""
        return (self.targets[target] if isinstance(target, str) else target).backend(self)

    def google(self) -> "Google":
        from seatrial.backends.google import Google

        return Google(lambda: asyncio.to_thread(self._google_credentials), self.endpoints)

    def gcs_options(self) -> dict[str, Any]:
        from seatrial.backends.google import refresh

        try:
            token = self._google_credentials()
        except InfraError as error:
            raise OSError(str(error)) from error
        try:
            if not token.valid:
                refresh(token)  # gcsfs would try an expired login for 30 s, and then hide the reason
        except InfraError as error:
            if not error.retry:
                raise OSError(str(error)) from error
        return {"token": token, "endpoint_url": self.endpoints.get("storage.googleapis.com")}

    def _google_credentials(self) -> "Credentials":
        import google.auth

        from seatrial.backends.google import SCOPES, as_infra_errors

        with as_infra_errors():
            if self.gcp_credentials:
                from prefect_gcp import GcpCredentials

                with _loading_block("GcpCredentials", self.gcp_credentials, "the site's gcp_credentials"):
                    block = GcpCredentials.load(self.gcp_credentials, _sync=True)
                if block.service_account_info or block.service_account_file:
                    return cast(
                        "Credentials", block.get_credentials_from_service_account().with_scopes(SCOPES)
                    )
            return google.auth.default(SCOPES)[0]

    def open_history(self, dataset: str | None = None) -> History:
        """Return the history store, which connects on first use. With no dataset, it reads them all."""
        if dataset is not None:
            dataset_name(dataset)
        return self._history(dataset).of_site(self.name, *self.former_names)

    def _history(self, dataset: str | None) -> History:
        if (history := self.history).kind == "sqlite":
            from seatrial.history.sqlite import SqliteStore

            return SqliteStore(Path(history.path or storage.home() / "history.db").expanduser())
        if history.kind == "postgres":
            from seatrial.history.postgres import PostgresStore

            return PostgresStore(history.secret, self._load_secret_now)
        project, prefix = history.project, history.prefix
        credentials, endpoint = cache(self._google_credentials), self.endpoints.get("bigquery.googleapis.com")

        @cache
        def store(name: str) -> History:
            from seatrial.history.bigquery import BigQueryStore

            return BigQueryStore(project, prefix + name, credentials, endpoint, history.max_gib_billed)

        return Datasets(store, history.dataset, dataset, f"{self.output_root}records/datasets/{self.name}/")

    async def load_block(self, kind: Any, name: str, field: str) -> Any:
        """Load a block of this class. An error says which field names it."""
        with _loading_block(kind.__name__, name, field):
            return await kind.aload(name)

    async def load_notifier(self, name: str) -> "NotificationBlock":
        """Load a notification block. An error never quotes the block, whose address is a secret."""
        from prefect.blocks.abstract import NotificationBlock
        from prefect.blocks.core import Block

        try:
            block: object = await Block.aload(name)
        except Exception as error:
            why = f"the block {name!r} does not load ({type(error).__name__})"
            raise InfraError(f"{why}; create it, or correct the site's notify", "config") from None
        if not isinstance(block, NotificationBlock):
            raise InfraError(f"{name!r} is not a notification block; correct the site's notify", "config")
        return block

    def _load_secret_now(self, name: str) -> str:
        """Load a secret for a caller that blocks, in whose thread an event loop may be running."""
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(copy_context().run, asyncio.run, self.loaded_secret(name)).result()
            except BadInput:
                raise
            except Exception as error:
                why = f"secret {name} does not load: {explain(error)}; check that Prefect answers"
                raise InfraError(why, "network", retry=True) from error

    async def loaded_secret(self, name: str) -> str:
        """Return a secret as it was last loaded, as at a run's start, so that Prefect need not answer."""
        return self._from_blocks.get(name) or await self.load_secret(name)

    async def load_secret(self, name: str) -> str:
        value: object
        if name in self.secrets:
            from prefect.blocks.system import Secret

            try:
                value = (await self.load_block(Secret, self.secrets[name], "the site's secrets")).get()
            except InfraError as error:
                raise BadInput(f"secret {name} is missing: {error}") from None
        else:
            value = os.environ.get(name)
            if not value:
                raise BadInput(
                    f"secret {name} is missing; export it, or name its block in the site's secrets"
                )
        if not isinstance(value, str) or len(value.strip()) < MIN_SECRET_LENGTH or "\0" in value:
            raise BadInput(
                f"secret {name} must be text of {MIN_SECRET_LENGTH} characters or more; correct it"
            )
        if name in self.secrets:
            self._from_blocks[name] = value
        return value
