"""The settings that every part has, and how any kind is loaded."""

import difflib
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from lmworker.errors import ConfigError
from lmworker.settings.sources import (
    ENV_PREFIX,
    did_you_mean,
    own_variables,
    read_environment,
    read_toml,
)

MOST_IMAGES = 1024
HOST_AND_PORT = r"(?P<host>[A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(?::(?P<port>[0-9]{1,5}))?"

Count = Annotated[int, Field(ge=1, le=10**12)]
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Retention = Annotated[int, Field(ge=1, le=10**9)]
CommaList = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[!-+\--~]+$")], ...],
    BeforeValidator(lambda v: re.findall(r"[^,\s]+", v) if isinstance(v, str) else v),
    PlainSerializer(",".join),
]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._:/-]{1,200}$")]


class ClientSettings(BaseModel):
    """What clients and workers share."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, str_strip_whitespace=True
    )

    redis_url: str = Field(default="redis://localhost:6379/0", repr=False)
    """Where Redis is: a redis, rediss, unix or sentinel URL."""
    queue: _Name = "lmworker"
    """The queue, which serves one model."""
    key_prefix: _Name = "lmworker"
    """The start of every key and channel name."""
    redis_wait: Seconds = 60
    """Seconds that a client waits for a Redis that has gone away."""
    event_retention: Retention = 3600
    """Seconds to keep a job's events after it ends."""
    result_retention: Retention = 86400
    """Seconds to keep a job's result after it ends."""
    max_queue_length: Count = 100_000
    """The most waiting jobs of one tenant that a client will add to."""
    keep_failed_requests: bool = True
    """Keep a failed job's request for as long as its result, so that it can be retried."""
    max_request_bytes: Count = 16 * 2**20
    """The largest request, as UTF-8 JSON."""
    max_request_items: Count = 1_200_000
    """The most items of JSON in a request: a token id counts 1, and a list or an object 10."""
    max_messages: Count = 10_000
    """The most messages in a request."""
    max_stop_strings: Count = 64
    """The most stop strings in a request."""
    max_stop_length: Count = 1024
    """The most characters in a stop string."""
    max_grammar_bytes: Count = 2**20
    """The most bytes of `tools`, or of a schema, a grammar, a regex or choices."""
    max_images: Annotated[int, Field(ge=0, le=MOST_IMAGES)] = 16
    """The most images in a request. At 0, a worker serves a vision model's text alone."""
    max_nesting: Annotated[int, Field(ge=5, le=128)] = 64
    """The deepest nesting of lists and objects in a request."""
    webhook_hosts: CommaList = ()
    """The hosts that a webhook_url may name, separated by commas: HOST, HOST:PORT or *.DOMAIN."""

    @field_validator("webhook_hosts")
    @classmethod
    def _only_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(rf"(\*\.)?{HOST_AND_PORT}", host) for host in hosts):
            raise ValueError("each should be HOST, HOST:PORT or *.DOMAIN, with no scheme or path")
        return tuple(host.lower() for host in hosts)

    @field_validator("*", mode="before")
    @classmethod
    def _no_switch_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("takes a value, not true or false")
        return value

    @classmethod
    def load(cls, given: Mapping[str, Any], config: Path | None = None) -> Self:
        """Settings from `given`, where None means not given, the environment and a file."""
        shared = shared_values(config)
        values = {name: value for name, value in shared.items() if name in cls.model_fields}
        chosen = {n: v for n, v in given.items() if v is not None or n not in cls.model_fields}
        return cls.alone(values | chosen)

    @classmethod
    def alone(cls, values: Mapping[str, Any]) -> Self:
        """Settings from these values, and from nowhere else."""
        for name in values.keys() - cls.model_fields.keys():
            raise ConfigError(
                f"unknown setting {name!r}", hint=did_you_mean(name, cls.model_fields)
            )
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            cause = fault["msg"].removeprefix("Value error, ")
            shown = "" if not cls.model_fields[name].repr else f" (got {fault['input']!r})"
            raise ConfigError(f"{cause}{shown}", field=name) from None

    def changed(self, *names: str) -> set[str]:
        """Those of some settings that do not have their defaults."""
        return {n for n in names if getattr(self, n) != type(self).model_fields[n].default}

    def as_environment(self) -> dict[str, str]:
        """The variables that give a child process these settings."""
        chosen = self.model_dump(exclude_unset=True, exclude_none=True)
        return {
            ENV_PREFIX + name.upper(): shlex.join(value) if isinstance(value, tuple) else str(value)
            for name, value in chosen.items()
        }

    def for_a_child(self) -> dict[str, str]:
        """A whole environment with these settings, and no file that could add to them."""
        return {**os.environ, **self.as_environment(), f"{ENV_PREFIX}CONFIG": ""}


class ServiceSettings(ClientSettings):
    """What every long-running process has."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """debug, info, warning or error."""
    log_format: Literal["text", "json"] = "text"
    """text, or json for one object on each line."""
    log_content: bool = False
    """Show prompts and answers in the log and in Flower."""

    @field_validator("log_level", "log_format", mode="before")
    @classmethod
    def _lower_case(cls, value: Any) -> Any:
        return str(value).strip().lower()


def all_names(kind: type[ClientSettings] = ClientSettings) -> set[str]:
    """The settings of every command, so that one file can serve them all."""
    return set(kind.model_fields).union(*map(all_names, kind.__subclasses__()))


def shared_values(config: Path | None) -> dict[str, Any]:
    """What the file and the environment say, for any command."""
    names = all_names()
    path = config or os.environ.get(ENV_PREFIX + "CONFIG")
    return {**(read_toml(Path(path), names) if path else {}), **read_environment(names)}


def check_environment() -> None:
    """Refuse a variable that looks like a misspelt setting. Others may be the user's own."""
    names = all_names()
    for variable in own_variables():
        name = variable.removeprefix(ENV_PREFIX).lower()
        if name not in names:
            swapped = [known for known in names if sorted(known) == sorted(name)]
            for close in swapped or difflib.get_close_matches(name, names, 1, cutoff=0.85):
                raise ConfigError(
                    f"{variable} is not a setting",
                    hint=f"did you mean {ENV_PREFIX}{close.upper()}?",
                )
