"""Settings, each from a flag, else `LMWORKER_<NAME>`, else a TOML file."""

from lmworker.settings.client import ClientSettings, ServiceSettings, check_environment
from lmworker.settings.services import FlowerSettings, GatewaySettings, MetricsSettings, UpSettings
from lmworker.settings.sources import ENV_PREFIX, read_text
from lmworker.settings.worker import Settings

__all__ = [
    "ENV_PREFIX", "ClientSettings", "FlowerSettings", "GatewaySettings", "MetricsSettings",
    "ServiceSettings", "Settings", "UpSettings", "check_environment", "read_text",
]  # fmt: skip
