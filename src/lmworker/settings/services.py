"""The settings of what runs beside the workers."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from lmworker.settings.client import CommaList, Count, Retention, ServiceSettings
from lmworker.settings.worker import Settings

_Port = Annotated[int, Field(ge=1, le=65535)]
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
