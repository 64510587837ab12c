"""What an engine has on, as `capabilities` shows it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

Features = dict[str, bool]
_NAMES = (
    *("batching", "prefix_cache", "speculation", "drafter", "int8_weights"),
    *("native_kernels", "prepacked_weights"),
    *("triton_attention", "fused_layers", "cuda_graphs", "fast_sampling"),
)


def all_off() -> Features:
    """Every engine reports the same names."""
    return dict.fromkeys(_NAMES, False)


@contextmanager
def trying(name: str, features: Features) -> Iterator[None]:
    """Turn a fast path on if its check passes, and warn if the check raises."""
    try:
        yield
    except Exception as error:
        log.debug("The check of %s failed", name, exc_info=True)
        log.warning("%s is off, as it fails its check: %s: %s", name, type(error).__name__, error)
    else:
        features[name] = True
