"""What every SSH connection needs: the library, its options, and a key from a secret."""

import warnings
from collections.abc import Awaitable, Callable
from typing import Any

from seatrial.spec.errors import BadInput, InfraError

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "DSA is deprecated")
    import asyncssh as asyncssh

LoadSecret = Callable[[str], Awaitable[str]]

OPTIONS: dict[str, Any] = {
    "preferred_auth": "publickey",
    "keepalive_interval": 25,
    "keepalive_count_max": 1,
    "encryption_algs": "^aes128-gcm@openssh.com",  # the cheapest for us
    "gss_host": None,
    "x509_trusted_certs": None,
}


async def load_key(secret: str, load_secret: LoadSecret) -> asyncssh.SSHKey:
    try:
        return asyncssh.import_private_key((await load_secret(secret)).strip())
    except BadInput as error:
        raise InfraError(str(error), "config") from None
    except ValueError:
        fix = "store the whole file, with its line breaks and no passphrase"
        raise InfraError(f"secret {secret} is not a private SSH key; {fix}", "config") from None
