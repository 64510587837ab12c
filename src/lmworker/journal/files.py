"""Files for batches: a record, and the content in compressed blocks."""

import base64
import zlib
from typing import ClassVar

from lmworker.journal.scripts import script
from lmworker.journal.stored import Staging, Stored
from lmworker.transport.steps import Command, Op, milliseconds

BLOCK_BYTES = 2**18


class File(Stored):
    """An uploaded file, or a batch's output. It never changes."""

    noun: ClassVar[str] = "file"
    plural: ClassVar[str] = "files"

    filename: str
    purpose: str
    bytes: int
    blocks: int


def pack(data: bytes) -> str:
    """A block as it is stored. It is text, because our connections decode every reply."""
    return base64.b64encode(zlib.compress(data, 3)).decode()


def stage(prefix: str, tenant: str, file_id: str, most_bytes: int) -> Staging:
    """Where a new file's packed blocks go, before `create`."""
    return Staging(tenant, file_id, _blocks_key(prefix, file_id), most_bytes)


def create(
    prefix: str, blocks: Staging, filename: str, purpose: str, size: int, keep: float
) -> Op[File]:
    """Make a file of `size` bytes from its blocks, and keep it for `keep` seconds."""
    arguments = {
        "id": blocks.id,
        "tenant": blocks.tenant,
        "filename": filename,
        "purpose": purpose,
        "bytes": size,
        "blocks": blocks.count,
        "size": blocks.size,
        "keep": milliseconds(keep),
    }
    if not (yield script("create_file", arguments)):
        raise blocks.lost()
    return (yield from File.load(prefix, blocks.id))


def read_block(prefix: str, file: File, number: int) -> Op[bytes]:
    """One block's content. This raises `NotFound` if the file has gone meanwhile."""
    packed = yield Command(["HGET", _blocks_key(prefix, file.id), number])
    if packed is None:
        raise File.not_found(file.id)
    return zlib.decompress(base64.b64decode(packed))


def erase(prefix: str, file: File) -> Op[None]:
    """Delete a file. A batch that was made from it goes on."""
    keys = [File.key(prefix, file.id), _blocks_key(prefix, file.id)]
    yield script("erase", {"tenant": file.tenant, "id": file.id, "keys": keys})


def _blocks_key(prefix: str, file_id: str) -> str:
    return f"{File.key(prefix, file_id)}:blocks"
