"""The settings of what runs beside the workers."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator

from lmworker.errors import ConfigError
from lmworker.settings.client import CommaList, Count, Retention, Seconds, ServiceSettings
from lmworker.settings.worker import Settings

_Port = Annotated[int, Field(ge=1, le=65535)]
_Tables = Annotated[
    tuple[dict[str, Any], ...],
    BeforeValidator(lambda given: json.loads(given) if isinstance(given, str) else given),
    PlainSerializer(json.dumps),
]
_Host = Annotated[str, Field(min_length=1)]


class FlowerSettings(ServiceSettings):
    """For `lmworker flower`."""

    flower_host: _Host = "127.0.0.1"
    """The address that Flower listens on."""
    flower_port: _Port = 5555
    """The port that Flower listens on."""
    flower_login: str | None = Field(default=None, repr=False)
    """NAME:PASSWORD for Flower. If it is not set, a login is generated and printed."""

    @field_validator("flower_login")
    @classmethod
    def _name_and_password(cls, value: Any) -> Any:
        if value is not None and not re.fullmatch(r"[!-9;-~]+:[ -~]+", value):
            raise ValueError("should look like NAME:PASSWORD, in ASCII")
        return value


class MetricsSettings(ServiceSettings):
    """For `lmworker metrics`."""

    metrics_host: _Host = "127.0.0.1"
    """The address that the Prometheus exporter listens on."""
    metrics_port: _Port = 9465
    """The port that the Prometheus exporter listens on."""


class GatewaySettings(ServiceSettings):
    """For `lmworker gateway`."""

    gateway_host: _Host = "127.0.0.1"
    """The address that the gateway listens on."""
    gateway_port: _Port = 8000
    """The port that the gateway listens on."""
    api_keys: CommaList = Field(default=(), repr=False)
    """The API keys that callers may use, separated by commas."""
    allow_anonymous: bool = False
    """Let the gateway listen on a non-loopback address without API keys."""
    cors_origins: CommaList = ()
    """The origins whose web pages may call the gateway, separated by commas."""
    keep_alive: Annotated[float, Field(ge=0.1, le=3600)] = 15
    """Seconds of silence after which a stream sends a keep-alive comment."""
    orphan_timeout: Annotated[float, Field(ge=1, le=1e9)] = 30
    """If the gateway dies, its OpenAI requests are cancelled after this many seconds."""
    max_file_bytes: Count = 200 * 2**20
    """The largest file that may be uploaded for a batch."""
    max_batch_rows: Count = 100_000
    """The most rows in a batch."""
    max_stored_bytes: Count = 2**30
    """The most bytes of Redis that one tenant's files and unfinished batches may take."""
    file_retention: Retention = 7 * 86400
    """Seconds to keep an uploaded file, and to keep a batch and its output after it ends."""


class UpSettings(Settings, FlowerSettings, MetricsSettings, GatewaySettings):
    """For `lmworker up`."""

    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    """How many workers to start (default: one for each GPU, or one on the CPU)."""
    models: _Tables = Field(default=(), repr=False)
    """Several models: a JSON list, or [[models]] in TOML, each with its own worker settings."""
    idle_timeout: Annotated[float, Field(ge=0.1, le=1e9)] | None = None
    """Start a worker only when there is work, and stop it after this many seconds with none."""
    min_turn: Seconds = 60
    """The fewest seconds for which a busy model keeps a device that another is waiting for."""
    flower: bool = False
    """Start Flower too."""
    metrics: bool = False
    """Start the Prometheus exporter too."""
    gateway: bool = False
    """Start the HTTP gateway too."""
    redis_port: _Port = 6379
    """The port of the Redis that is started if redis_url is not set."""
    redis_dir: Path = Path("~/.local/state/lmworker")
    """The data folder of the Redis that is started if redis_url is not set."""

    @property
    def local_redis_url(self) -> str:
        """What no `redis_url` stands for."""
        return f"redis://127.0.0.1:{self.redis_port}/0"

    def each_model(self) -> list["UpSettings"]:
        """Each model's settings, with the host's own as their defaults. Raises `ConfigError`."""
        if not self.models:
            return [self]
        if stray := sorted({"model", "model_name"} & self.model_fields_set):
            raise ConfigError("belongs in one of the [[models]]", field=stray[0])
        found: dict[str, UpSettings] = {}
        for number, table in enumerate(self.models, 1):
            try:
                own = self._with_a_model(table)
                if own.queue in found:
                    raise ConfigError(f"an earlier model has {own.queue}", field="queue")
            except ConfigError as error:
                raise ConfigError(f"model {number} of [[models]]: {error.message}") from None
            found[own.queue] = own
        return list(found.values())

    def _with_a_model(self, table: dict[str, Any]) -> "UpSettings":
        own = {key.replace("-", "_"): value for key, value in table.items()}
        if len(own) < len(table):
            raise ConfigError("a setting is there twice")
        for name in own.keys() & UpSettings.model_fields.keys() - _OF_ONE_MODEL:
            hint = "put it above the first [[models]]"
            if name == "name":
                hint = "callers ask for model_name"
            raise ConfigError("is for the whole host", field=name, hint=hint)
        shared = {name: getattr(self, name) for name in self.model_fields_set - {"models", "queue"}}
        # TOML has no null, so an empty text unsets one of the host's settings.
        own = {name: value for name, value in (shared | own).items() if value != ""}
        settings = UpSettings.alone(own)
        if "model" not in own:
            raise ConfigError("is missing", field="model")
        name = unicodedata.normalize("NFC", settings.model_name or settings.model)
        queue = own.setdefault("queue", re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("-"))
        if not queue:
            raise ConfigError("is needed, as none can be made of this name", field="queue")
        if self.name:  # or all the models' workers would have the same names
            own["name"] = f"{queue}-{self.name}"
        return UpSettings.alone(own)


_OF_ONE_MODEL = {*Settings.model_fields, "workers", "idle_timeout"} - {
    *("redis_url", "key_prefix", "name", "health_file", "claims_dir")
}
