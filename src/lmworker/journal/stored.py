"""What a tenant's files and batches share: a list of each, and a limit on their size."""

from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel

from lmworker.errors import NotFound, QuotaExceeded, Unavailable, Unsupported
from lmworker.journal.scripts import as_dict, script
from lmworker.transport.steps import Op

FORMAT = 1
_BYTES_FOR_A_FIELD = 64
"""About what Redis needs for each field of a large hash, beside its text."""


class Stored(BaseModel):
    """The record of a file or a batch. Times are milliseconds on Redis's clock."""

    noun: ClassVar[str]
    plural: ClassVar[str]

    id: str
    v: int
    tenant: str
    created: int
    expires: int

    @classmethod
    def key(cls, prefix: str, its_id: str) -> str:
        """The key of a record."""
        return f"{prefix}:{cls.noun}:{its_id}"

    @classmethod
    def from_hash(cls, its_id: str, flat: list[str]) -> Self:
        """The record in a script's reply of names and values, or raise `NotFound`."""
        if not flat:
            raise cls.not_found(its_id)
        fields = as_dict(flat)
        if int(fields["v"]) > FORMAT:
            raise Unsupported(f"{its_id} was written by a later release of lmworker")
        return cls.model_validate({**fields, "id": its_id})

    @classmethod
    def load(cls, prefix: str, its_id: str) -> Op[Self]:
        """A record, or raise `NotFound`."""
        [flat] = yield script("read_hashes", {"keys": [cls.key(prefix, its_id)]})
        return cls.from_hash(its_id, flat)

    @classmethod
    def not_found(cls, its_id: str) -> NotFound:
        """The error for an id with no record, or for someone else's."""
        return NotFound(f"there is no {cls.noun} {its_id[:128]!a}, or it is past its retention")


_Kind = TypeVar("_Kind", bound=Stored)


def page(
    kind: type[_Kind],
    prefix: str,
    tenant: str,
    is_wanted: Callable[[_Kind], bool],
    limit: int,
    after: str | None,
    is_oldest_first: bool = False,
) -> Op[tuple[list[_Kind], bool]]:
    """Some of a tenant's files or batches, and whether there are more."""
    arguments: dict[str, Any] = {
        "tenant": tenant,
        "kind": kind.plural,
        "start_of_key": kind.key(prefix, ""),
        "is_oldest_first": is_oldest_first,
    }
    found: list[_Kind] = []
    while len(found) <= limit:
        reply = yield script("list_stored", {**arguments, "after": after})
        if reply is None:
            raise NotFound(f"that {kind.noun} is not listed", field="after", hint="start again")
        if not reply:
            break
        found += filter(is_wanted, [kind.from_hash(name, flat) for name, flat in reply if flat])
        after = reply[-1][0]
    return found[:limit], len(found) > limit


class Staging:
    """The blocks of a new file, or the rows of a new batch, on their way into one hash."""

    def __init__(self, tenant: str, its_id: str, key: str, most_bytes: int) -> None:
        self.tenant = tenant
        self.id = its_id
        self.count = 0
        self.size = 0
        """The bytes of Redis that they take."""
        self._key = key
        self._most_bytes = most_bytes

    def add(self, texts: list[str]) -> Op[None]:
        """Store the next ones."""
        self.size += sum(len(text.encode()) + _BYTES_FOR_A_FIELD for text in texts)
        arguments = {"tenant": self.tenant, "id": self.id, "key": self._key, "texts": texts}
        numbers = {"first": self.count, "size": self.size, "most": self._most_bytes}
        if not (yield script("stage", arguments | numbers)):
            raise QuotaExceeded(
                f"the tenant {self.tenant} may store {self._most_bytes} bytes of files and batches",
                field="max_stored_bytes",
                hint="delete some files, or let a batch end",
            )
        self.count += len(texts)

    def discard(self) -> Op[None]:
        """Erase them. They would also expire by themselves."""
        self.count = 0
        self.size = 0
        yield script("erase", {"tenant": self.tenant, "id": self.id, "keys": [self._key]})

    def lost(self) -> Unavailable:
        """The error if some are missing at the end."""
        return Unavailable(f"Redis has lost a part of {self.id}", hint="send the request again")
