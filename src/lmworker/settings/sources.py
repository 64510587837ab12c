"""The environment and TOML files, as values by name.

pydantic-settings would replace only the few lines that merge these. It ignores a missing file, and
refuses byte-order marks and Kubernetes' service variables, so the readers here would still be
needed, with more code to attach them, and the client would have two more dependencies.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import webencodings

from lmworker.errors import ConfigError

ENV_PREFIX = "LMWORKER_"

_LINK_NAME = re.compile(
    r".+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
)
_LINK_ADDRESS = re.compile(r"(tcp|udp|sctp)://\S+:\d+")


def read_text(path: Path) -> str:
    """A text file that a user saved: UTF-8, or what its byte-order mark says."""
    try:
        text: str = webencodings.decode(path.expanduser().read_bytes(), "utf-8", "strict")[0]
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text", hint="save it as UTF-8") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_service_link(variable: str, value: str) -> bool:
    """Whether a variable is one that Kubernetes, or a Docker link, sets to say where a service is.

    A service named lmworker-gateway gives every pod `LMWORKER_GATEWAY_PORT=tcp://10.0.0.1:8000`.
    """
    if variable.endswith("_PORT") and _LINK_ADDRESS.fullmatch(value):
        return True
    return _LINK_NAME.fullmatch(variable) is not None


def own_variables() -> dict[str, str]:
    """The `LMWORKER_*` variables, apart from those that a platform has set."""
    return {
        variable: value
        for variable, value in os.environ.items()
        if variable.startswith(ENV_PREFIX) and not is_service_link(variable, value)
    }


def read_environment(names: Collection[str]) -> dict[str, str]:
    """An empty variable is an unset one: Compose passes `${NAME:-}` that way."""
    variables = own_variables()
    found = {name: variables.get(ENV_PREFIX + name.upper()) for name in names}
    return {name: value for name, value in found.items() if value}


def read_toml(path: Path, names: Collection[str]) -> dict[str, Any]:
    """A file's values, or an error for a key that is none of `names`."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, dict) and name == "models":
            raise ConfigError(f"{path}: start each model with [[models]], in double brackets")
        if isinstance(value, dict):
            raise ConfigError(f"{path}: settings go at the top level, not under [{key}]")
        if name not in names:
            raise ConfigError(f"{path}: unknown setting {key!r}", hint=did_you_mean(key, names))
        if name in values:
            raise ConfigError(f"{path}: {name} is set twice")
        values[name] = value
    return values


def did_you_mean(name: str, names: Collection[str]) -> str | None:
    """The hint for a name that is not a setting."""
    close = difflib.get_close_matches(name.lower(), names, n=1)
    return f"did you mean {close[0]!r}?" if close else None
