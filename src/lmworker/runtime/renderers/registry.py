"""Renderers by name. Each is imported only when it is chosen."""

import functools
import logging
import pkgutil
from importlib.metadata import entry_points

from lmworker.errors import ConfigError
from lmworker.runtime.renderers.base import Renderer

log = logging.getLogger(__name__)

_OWN = {
    "hf": "hf:HFRenderer",
    "mistral": "mistral:MistralRenderer",
    "deepseek_v32": "deepseek_v32:DeepSeekV32Renderer",
    "grok2": "grok2:Grok2Renderer",
    "qwen_vl": "qwen_vl:QwenVLRenderer",
    "none": "none:NoRenderer",
}


def register(name: str, target: str) -> None:
    """Let `--renderer NAME` choose the class at `target`, which is `module:Class`."""
    if name == "auto" or not all(target.partition(":")):
        raise ConfigError(f"renderer: cannot register {name!r} as {target!r}; give module:Class")
    _add(_known(), name, target)


def find(name: str) -> type[Renderer]:
    """The class for a name, or for a `module:Class` of its own."""
    target = name if ":" in name else _known().get(name)
    if target is None:
        raise ConfigError(f"renderer: {name!r} is not one of auto, {', '.join(sorted(_known()))}")
    try:
        found = pkgutil.resolve_name(target)
    except Exception as error:
        raise ConfigError(f"renderer: {target} cannot be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Renderer)):
        raise ConfigError(f"renderer: {target} is not a subclass of lmworker.renderers.Renderer")
    return found


@functools.cache
def _known() -> dict[str, str]:
    known = {name: f"{__package__}.{target}" for name, target in _OWN.items()}
    for point in entry_points(group="lmworker.renderers"):
        _add(known, point.name, point.value)
    return known


def _add(known: dict[str, str], name: str, target: str) -> None:
    if known.get(name, target) != target:
        log.warning("The renderer %r was %s, and is now %s", name, known[name], target)
    known[name] = target
