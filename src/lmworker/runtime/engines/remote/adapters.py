"""An outside engine's side of the store of adapters."""

import asyncio
import functools
import logging
import uuid
from typing import Any

import torch

from lmworker.errors import Unsupported
from lmworker.runtime.adapters.config import read_config
from lmworker.runtime.adapters.folder import CONFIG, WEIGHTS, AdapterFiles
from lmworker.runtime.adapters.store import Checked
from lmworker.runtime.adapters.targets import Targets
from lmworker.runtime.adapters.weights import check_numbers, read_factors
from lmworker.runtime.engines.remote.base import Engine
from lmworker.settings import read_text

log = logging.getLogger(__name__)

_WAIT_SECONDS = 120


class ServerLoader:
    """A server may end on a wrong shape, or leave a setting out, so adapters are checked here."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop, skeleton: Any) -> None:
        self._engine = engine
        self._loop = loop
        self._targets = Targets()
        for name, layer in skeleton.named_modules():
            if isinstance(layer, torch.nn.Linear) and layer is not skeleton.get_output_embeddings():
                self._targets.add(name, layer.in_features, layer.out_features)

    def check(self, files: AdapterFiles) -> Checked:
        """Raise if an adapter does not suit the model."""
        config = read_config(read_text(files.folder / CONFIG))
        for key in ("rank_pattern", "alpha_pattern"):
            if getattr(config, key):
                raise Unsupported(f"it has {key}, which only the torch engine applies")
        factors = read_factors(files.folder / WEIGHTS, config, self._targets)
        check_numbers(files.folder / WEIGHTS, factors)
        size = 2 * sum(layer.numbers for layer in factors)
        return Checked(size, functools.partial(self._load, files))

    def unload(self, loaded: str) -> None:
        """Have the server forget it."""
        try:
            self._wait_for(self._engine.unload_adapter(loaded))
        except Exception as error:
            log.warning("The engine has kept an adapter: %s", error)

    def _load(self, files: AdapterFiles) -> str:
        name = f"adapter-{uuid.uuid4().hex}"  # several workers may be attached to one server
        self._wait_for(self._engine.load_adapter(name, files.folder.resolve()))
        return name

    def _wait_for(self, work: Any) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result(_WAIT_SECONDS)
