"""kombu's Redis transport over our own connections.

One reading of the URL then serves every scheme, and Celery never holds the password, so it
cannot log it or show it in Flower.
"""

from typing import Any

import redis
from kombu.transport import redis as stock

from lmworker.journal.address import Address
from lmworker.journal.link import connect

# Celery sends its broker settings to any monitor as JSON, so they hold only a key into this.
_ADDRESSES: dict[str, Address] = {}


def broker_settings(address: Address) -> dict[str, Any]:
    """Celery's settings for a broker at `address`. Their URL is shown, and never dialled."""
    _ADDRESSES[address.place] = address
    options = address.options
    host, port = options.get("host", "localhost"), options.get("port", 6379)
    url = f"redis://{f'[{host}]' if ':' in host else host}:{port}/{options.get('db', 0)}"
    return {
        # CELERY_BROKER_URL, which another app on the host may have set, outranks broker_url.
        "broker_read_url": url,
        "broker_write_url": url,
        "broker_transport": f"{__name__}:Transport",
        "broker_transport_options": {"place": address.place},
    }


class _Channel(stock.Channel):
    def _get_pool(self, asynchronous: bool = False) -> Any:
        address = _ADDRESSES[self.connection.client.transport_options["place"]]
        database = address.options.get("db", 0)
        self.keyprefix_fanout: str = self.keyprefix_fanout.format(db=database)
        self._owner = connect(redis, address, decode=False)
        return self._owner.connection_pool

    def _basic_cancel(self, consumer_tag: str) -> None:
        # After a malformed control message, kombu puts this off until Celery has closed the
        # channel, and what it then raises would end the worker.
        if not self.closed:
            super()._basic_cancel(consumer_tag)  # type: ignore[no-untyped-call]


class Transport(stock.Transport):
    """Connects to the address that `broker_settings` was given."""

    Channel = _Channel
    # A full Redis refuses Celery's declarations. This makes it try again, and not exit.
    connection_errors = (*stock.Transport.connection_errors, redis.exceptions.OutOfMemoryError)
