"""A folder of small JSON files of one model, which a person may have edited. These calls block."""

import glob
from codecs import BOM_UTF8
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from pydantic import BaseModel, ValidationError

from seatrial import storage
from seatrial.spec.errors import InfraError
from seatrial.storage.disk import DiskFull

Document = TypeVar("Document", bound=BaseModel)


class Damaged(InfraError):
    """A stored file does not hold what it should."""


@dataclass(frozen=True)
class Store(Generic[Document]):
    """Reads and writes documents by name. A call that fails raises `InfraError`."""

    folder: str
    model: type[Document]
    fix: str = "correct or delete it"  # for a damaged file
    durable: bool = True  # whether a write must outlast a power cut

    def url(self, name: str) -> str:
        return f"{self.folder}{name}.json"

    def get(self, name: str) -> Document | None:
        with _doing(f"read {self.url(name)}"):
            data = storage.read(self.url(name))
        try:
            return None if data is None else self.model.model_validate_json(data.removeprefix(BOM_UTF8))
        except ValidationError as error:
            why = error.errors()[0]["msg"]
            raise Damaged(f"{self.url(name)} is damaged ({why}); {self.fix}", "config") from None

    def put(self, name: str, document: Document) -> None:
        with _doing(f"write {self.url(name)}"):
            storage.write(self.url(name), document.model_dump_json().encode(), self.durable)

    def remove(self, name: str) -> None:
        with _doing(f"remove {self.url(name)}"):
            storage.remove(self.url(name))

    def files(self, pattern: str = "*") -> dict[str, storage.File]:
        """Return the files whose names match a glob, by name, without reading them."""
        with _doing(f"read {self.folder}"):
            found = storage.find(f"{glob.escape(self.folder)}{pattern}.json")
        depth = pattern.count("/") + 1
        return {"/".join(file.url.split("/")[-depth:]).removesuffix(".json"): file for file in found}

    def list(self, pattern: str = "*", damaged: list[str] | None = None) -> dict[str, Document]:
        """Return the documents by name. A damaged one is left out, and described in `damaged`."""

        def get(name: str) -> Document | None:
            try:
                return self.get(name)
            except Damaged as error:
                if damaged is not None:
                    damaged.append(str(error))
                return None

        names = self.files(pattern)
        with ThreadPoolExecutor(16) as pool:
            found = (pool.map if storage.is_url(self.folder) else map)(get, names)
            return {name: document for name, document in zip(names, found, strict=True) if document}


@contextmanager
def _doing(what: str) -> Iterator[None]:
    try:
        yield
    except DiskFull as error:
        raise InfraError(str(error), "config") from error
    except OSError as error:
        raise InfraError(f"cannot {what}: {error}; check the site's output") from error
