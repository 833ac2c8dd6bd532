"""A cluster's address and credentials: a pod's own, or a kubeconfig's, which may come from an exec plug-in."""

import asyncio
import os
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

import httpx

from seatrial.backends.kubernetes.target import Cluster
from seatrial.spec.errors import InfraError

if TYPE_CHECKING:
    from seatrial.site.model import Site

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# A kubeconfig's token may come from a file that rotates, or from a plug-in that gives no expiry.
RELOAD_SECONDS = 300
PLUGIN_SECONDS, RETRY_SECONDS = 60, 30


@dataclass(frozen=True)
class Access:
    server: str
    tls: ssl.SSLContext
    # From the Authorization header that was just refused ("" if none was sent), if any, to the one to send.
    authorization: Callable[[str | None], Awaitable[str]]
    tls_name: str | None = None
    proxy: str | None = None
    keep_alive: bool = True  # a connection would keep a client's certificate after it has expired


async def connect(site: "Site", cluster: Cluster) -> Access:
    """Use the target's block, else a kubeconfig, else the pod's service account, as kubectl would."""
    path = os.environ.get("KUBECONFIG")
    if cluster.credentials:
        blocks = await asyncio.to_thread(import_module, "prefect_kubernetes.credentials")
        field = "the target's credentials"
        block = await site.load_block(blocks.KubernetesCredentials, cluster.credentials, field)
        if saved := block.cluster_config:
            return await _Kubeconfig(saved.config, saved.context_name).access()
    elif not cluster.in_cluster:
        default = Path("~/.kube/config").expanduser()
        if path or cluster.kubectl_context or default.exists():
            return await _Kubeconfig(path or str(default), cluster.kubectl_context).access()
    return await _Kubeconfig(path, None).access() if path else _from_inside()


def _from_inside() -> Access:
    host, token = os.environ.get("KUBERNETES_SERVICE_HOST"), SERVICE_ACCOUNT / "token"
    if not host or not token.exists():
        fix = "run the flow in a pod of that cluster, set KUBECONFIG, or give the target credentials=…"
        raise InfraError(f"there is no kubeconfig, and no service account here; {fix}", "config")

    async def authorization(refused: str | None) -> str:
        return f"Bearer {token.read_text().strip()}"

    port = int(os.environ.get("KUBERNETES_SERVICE_PORT", 443))
    server = str(httpx.URL(scheme="https", host=host, port=port))
    return Access(server, tls_context(str(SERVICE_ACCOUNT / "ca.crt")), authorization)


class _Kubeconfig:
    """The credentials in a kubeconfig, given as paths or as its parsed contents. They are renewed in time."""

    def __init__(self, config: str | dict[str, Any], context: str | None) -> None:
        self._config, self._context = config, context
        self._loading, self._header, self._renew_at = asyncio.Lock(), "", 0.0

    async def access(self) -> Access:
        loaded = await self._load()
        self._tls = tls_context(loaded.ssl_ca_cert) if loaded.verify_ssl else httpx.create_ssl_context(False)
        self._use(loaded)
        where = loaded.tls_server_name, loaded.proxy
        return Access(loaded.host, self._tls, self._authorization, *where, keep_alive=not loaded.cert_file)

    async def _authorization(self, refused: str | None) -> str:
        async with self._loading:
            if refused == self._header or time.monotonic() > self._renew_at:
                try:
                    self._use(await self._load())
                except InfraError as error:  # it has worked, so its provider may be down for a moment
                    if refused is not None:
                        raise InfraError(str(error), retry=True) from None
                    self._renew_at = time.monotonic() + RETRY_SECONDS  # the present credential may still do
            return self._header

    def _use(self, loaded: Any) -> None:
        if loaded.cert_file:
            self._tls.load_cert_chain(loaded.cert_file, loaded.key_file)
        half_life = (loaded.expires_at.timestamp() - time.time()) / 2 if loaded.expires_at else RELOAD_SECONDS
        # A token's file may end in a newline, and httpx would quote the whole header as it refused that.
        self._header = " ".join(loaded.api_key.get("BearerToken", "").split())
        self._renew_at = time.monotonic() + min(max(half_life, 1), RELOAD_SECONDS)

    async def _load(self) -> Any:
        library = await asyncio.to_thread(import_module, "kubernetes_asyncio")
        config, loaded = self._config, library.client.Configuration()
        try:
            if isinstance(config, str):
                merged = library.config.kube_config.KubeConfigMerger(config)
                # The first that names one, as in kubectl. It is kept, whatever `kubectl config` does later.
                named = (file.get("current-context") for file in merged.config_files.values())
                self._context, config = self._context or next(filter(None, named), None), merged.config
            if not config:
                raise FileNotFoundError("it does not exist")
            loader = library.config.kube_config.KubeConfigLoader(config, self._context, config_base_path=None)
            async with asyncio.timeout(PLUGIN_SECONDS):
                await _killing_its_plugin(loader.load_and_set(loaded))
        except TimeoutError:
            why = f"its plug-in gave nothing in {PLUGIN_SECONDS} s; log in first, since it cannot ask you"
        except (library.config.ConfigException, OSError) as error:
            said = str(error).partition("/{")[0]  # it names an entry by its contents, such as a token
            why = f"{said}; correct it, and see that its plug-in, if any, is installed and logged in"
        except Exception as error:  # such as YAML's, which may quote a line that holds a token
            mark = getattr(error, "problem_mark", None)
            why = f"{f'line {mark.line + 1} is not YAML' if mark else type(error).__name__}; correct it"
        else:
            loaded.expires_at = getattr(loader, "exec_plugin_expiry", None)
            return loaded
        which = self._config if isinstance(self._config, str) else "in the KubernetesCredentials block"
        raise InfraError(f"cannot use the kubeconfig {which}: {why}", "config")


async def _killing_its_plugin(loading: Awaitable[None]) -> None:
    """Await the library's loader. Cancelled, it leaves its plug-in running, which only its frames still hold."""
    try:
        await loading
    except asyncio.CancelledError as error:
        for value in [
            value for frame, _ in walk_tb(error.__traceback__) for value in frame.f_locals.values()
        ]:
            if isinstance(value, asyncio.subprocess.Process):
                with suppress(ProcessLookupError):
                    value.kill()
        raise


def tls_context(ca_file: str | None = None, ca: str | None = None) -> ssl.SSLContext:
    if not (ca_file or ca):
        return httpx.create_ssl_context()
    tls = ssl.create_default_context(cafile=ca_file, cadata=ca)
    # Python 3.13 would refuse the CAs of older clusters, which lack a key identifier.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls
