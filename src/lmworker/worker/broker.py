"""kombu's Redis transport over our own connections.

One reading of the URL then serves every scheme, and Celery never holds the password, so it
cannot log it or show it in Flower.
"""

from typing import Any

import redis
from kombu.transport import redis as stock

from lmworker.journal.address import Address
from lmworker.journal.link import connect


def display_url(address: Address) -> str:
    """What Celery takes for the broker's URL. It is shown, and never dialled."""
    options = address.options
    host, port = options.get("host", "localhost"), options.get("port", 6379)
    return f"redis://{f'[{host}]' if ':' in host else host}:{port}/{options.get('db', 0)}"


def transport_for(address: Address) -> type:
    """A transport class that connects to `address`."""

    class Channel(stock.Channel):
        def _get_pool(self, asynchronous: bool = False) -> Any:
            database = address.options.get("db", 0)
            self.keyprefix_fanout: str = self.keyprefix_fanout.format(db=database)
            self._owner = connect(redis, address, decode=False)
            return self._owner.connection_pool

    return type("Transport", (stock.Transport,), {"Channel": Channel})
