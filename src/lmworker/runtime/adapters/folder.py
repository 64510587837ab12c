"""The folder of adapters: which there are, whose they are, and what their files hold now."""

import hashlib
import os
import tomllib
from pathlib import Path
from typing import NamedTuple

from lmworker.errors import ConfigError, InvalidRequest, Unsupported
from lmworker.settings import read_text

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_ACCESS = "lmworker.toml"


class AdapterFiles(NamedTuple):
    """An adapter on disk. Two are equal for as long as neither file has changed."""

    name: str
    folder: Path
    stamps: tuple[tuple[int, int, int, int], ...]

    def digest(self) -> str:
        """A hash of both files, which is the same on every worker."""
        whole = hashlib.sha256()
        for name in (CONFIG, WEIGHTS):
            with (self.folder / name).open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()[:32]


class AdapterFolder:
    """Adapters can be added, replaced and removed while the worker runs."""

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser()
        if not self._path.is_dir():
            raise ConfigError(f"{path} is not a folder", field="adapter_dir")
        if (self._path / CONFIG).exists():
            hint = "name the folder that it is in"
            raise ConfigError(f"{path} is one adapter", field="adapter_dir", hint=hint)

    def names(self) -> list[str]:
        """Every adapter's, in order."""
        try:
            with os.scandir(self._path) as entries:
                return sorted(e.name for e in entries if e.is_dir() and not e.name.startswith("."))
        except OSError:
            return []

    def check_access(self, name: str, tenant: str) -> None:
        """To any other tenant, an adapter that is limited does not exist."""
        if not os.path.isdir(self._path / name) or not self._allows(name, tenant):
            raise InvalidRequest(f"there is none named {name!a}", field="adapter")

    def files(self, name: str) -> AdapterFiles:
        """Raises `OSError` if a file is missing. `name` is valid, and so is no path."""
        folder = self._path / name
        if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
            raise Unsupported("only safetensors are read, and it has adapter_model.bin")
        stats = [(folder / each).stat() for each in (CONFIG, WEIGHTS)]
        stamps = tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats)
        return AdapterFiles(name, folder, stamps)

    def _allows(self, name: str, tenant: str) -> bool:
        """A file that cannot be understood allows nobody."""
        path = self._path / name / _ACCESS
        if not os.path.lexists(path):
            return True
        fault = f'the {_ACCESS} of {name!a} should have only a line like: tenants = ["acme"]'
        try:
            table = tomllib.loads(read_text(path))
        except (ConfigError, tomllib.TOMLDecodeError):
            raise InvalidRequest(fault, field="adapter") from None
        if table.keys() != {"tenants"} or not isinstance(table["tenants"], list):
            raise InvalidRequest(fault, field="adapter")
        return tenant in table["tenants"]
