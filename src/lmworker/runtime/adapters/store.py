"""Loads adapters at their first use, and keeps them within a memory limit."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

from lmworker.errors import ConfigError, Error, InvalidRequest, ModelChanged, TooLarge
from lmworker.protocol.plan import AdapterVersion
from lmworker.runtime.adapters.folder import WEIGHTS, AdapterFiles, AdapterFolder
from lmworker.runtime.generation import Generation
from lmworker.settings import Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01


class Checked(NamedTuple):
    """An adapter that suits the model."""

    size: int
    """The bytes that it takes once it is loaded."""
    load: Callable[[], Any]
    """Gives what the engine needs for `Generation.adapter`."""


class Loader(Protocol):
    """An engine's side of the store. Jobs' own threads call it."""

    def check(self, files: AdapterFiles) -> Checked:
        """Raise if the engine cannot honour an adapter."""

    def unload(self, loaded: Any) -> None:
        """No job uses it any more."""


@dataclass
class _Entry:
    size: int
    loaded: Any
    users: WeakSet[Generation] = field(default_factory=WeakSet)

    @property
    def is_in_use(self) -> bool:
        return any(not generation.over for generation in self.users)


class AdapterStore:
    """A job whose adapter has no room waits until others end. Later jobs wait behind it."""

    def __init__(self, settings: Settings, loader: Loader, most_loaded: int = 10**9) -> None:
        assert settings.adapter_dir
        self._folder = AdapterFolder(settings.adapter_dir)
        self._max_bytes = settings.adapter_max_bytes
        self._most_loaded = most_loaded
        self._loader = loader
        self._digests: dict[str, tuple[AdapterFiles, str]] = {}
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        """By digest, with the least recently used first."""
        self._line = deque[Generation]()
        """The jobs whose adapters are not loaded, and any that came while room was short."""
        self._is_short_of_room = False
        self._lock = threading.Lock()
        self._hashing = threading.Lock()

    def listing(self) -> dict[str, bool]:
        """Each adapter in the folder, and whether it is loaded."""
        with self._lock:
            loaded = set(self._entries)
        current = {name for name, (_, digest) in list(self._digests.items()) if digest in loaded}
        return {name: name in current for name in self._folder.names()}

    def version(self, name: str, tenant: str) -> AdapterVersion:
        """What a new job gets for a name."""
        self._folder.check_access(name, tenant)
        with _naming(name):
            return AdapterVersion(name=name, digest=self._digest(self._folder.files(name)))

    def attach(
        self, generation: Generation, is_stopping: Callable[[], bool], has_begun: bool
    ) -> None:
        """Give a generation its plan's adapter, or halt it if `is_stopping` comes first."""
        version = generation.plan.adapter
        assert version
        with self._lock:
            if not self._is_short_of_room and self._use(version.digest, generation):
                return
            self._line.append(generation)
        try:
            while not is_stopping():
                if self._line[0] is generation:
                    self._load(version, generation, is_stopping, has_begun)
                    break
                time.sleep(_POLL_SECONDS)
        finally:
            with self._lock:
                self._line.remove(generation)
        if generation.adapter is None:
            generation.halt()

    def _use(self, digest: str, generation: Generation) -> bool:
        entry = self._entries.get(digest)
        if entry:
            self._entries.move_to_end(digest)
            entry.users.add(generation)
            generation.adapter = entry.loaded
        return entry is not None

    def _load(
        self,
        version: AdapterVersion,
        generation: Generation,
        is_stopping: Callable[[], bool],
        has_begun: bool,
    ) -> None:
        """Only the first job in the line calls this."""
        with self._lock:
            if self._use(version.digest, generation):
                return
        files = self._files_of(version, has_begun)
        with _naming(version.name):
            checked = self._loader.check(files)
            if checked.size > self._max_bytes:
                raise TooLarge(
                    f"it takes {checked.size} bytes, and adapter_max_bytes is {self._max_bytes}"
                )
            if not self._await_room(checked.size, is_stopping):
                return
            loaded = checked.load()
        try:
            self._files_of(version, has_begun)  # they may have been replaced meanwhile
        except Error:
            self._loader.unload(loaded)
            raise
        log.info("Loaded the adapter %a, of %d bytes", version.name, checked.size)
        with self._lock:
            self._entries[version.digest] = _Entry(checked.size, loaded)
            self._use(version.digest, generation)

    def _await_room(self, size: int, is_stopping: Callable[[], bool]) -> bool:
        try:
            while not is_stopping():
                with self._lock:
                    total = size + sum(entry.size for entry in self._entries.values())
                    if total <= self._max_bytes and len(self._entries) < self._most_loaded:
                        return True
                    idle = [digest for digest, e in self._entries.items() if not e.is_in_use]
                    oldest = self._entries.pop(idle[0]) if idle else None
                    self._is_short_of_room = oldest is None
                if oldest:
                    for ended in oldest.users:  # which may stay in memory for a while yet
                        ended.adapter = None
                    self._loader.unload(oldest.loaded)
                    del oldest
                else:
                    time.sleep(_POLL_SECONDS)
            return False
        finally:
            self._is_short_of_room = False

    def _files_of(self, version: AdapterVersion, has_begun: bool) -> AdapterFiles:
        """Raises if they are not those that the plan was made with."""
        try:
            files = self._folder.files(version.name)
            if self._digest(files) == version.digest:
                return files
        except (OSError, Error):
            pass
        when = "began this answer" if has_begun else "was there a moment ago"
        raise ModelChanged(f"{version.name!a} is no longer the one that {when}", field="adapter")

    def _digest(self, files: AdapterFiles) -> str:
        with self._hashing:  # many jobs for a new adapter come at once
            known, digest = self._digests.get(files.name, (None, ""))
            if known != files:
                digest = files.digest()
                self._digests[files.name] = (files, digest)
        return digest


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Whatever is wrong with an adapter is its own job's error."""
    try:
        yield
    except Error as error:
        kind = InvalidRequest if isinstance(error, ConfigError) else type(error)
        cause = error.message.removesuffix(f"; {error.hint}")
        raise kind(f"{name!a} cannot be used: {cause}", field="adapter", hint=error.hint) from None
    except OSError as error:
        cause = f"{Path(error.filename or WEIGHTS).name}: {error.strerror}"
        raise InvalidRequest(f"{name!a} cannot be read: {cause}", field="adapter") from None
    except Exception as error:  # safetensors has errors of its own, and a device can be full
        log.warning("The adapter %a could not be loaded", name, exc_info=True)
        raise InvalidRequest(f"{name!a} cannot be loaded: {error}", field="adapter") from None
