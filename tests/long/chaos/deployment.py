"""What the faults strike: Redis with its replica and Sentinel, the links to it, and the workers.

Two workers and two clients know Redis by one address, each through a proxy. The third worker and
the third client ask Sentinel, and have no proxy. One gateway goes each way.
"""

from contextlib import ExitStack, suppress

from redis.exceptions import RedisError, ResponseError

from tests.support.fleet import Fleet
from tests.support.proxy import Proxy
from tests.support.receiver import WEBHOOKS
from tests.support.servers import RedisServer, fail_over
from tests.support.waiting import until

STEP_SECONDS = 0.01
LEASE = 1.5
SLOTS = 80
"""Two workers have room for the whole load, or a lower class could rightly wait without end."""
_WORKER = {"step": STEP_SECONDS, "lease": LEASE, "grace": 0.3, "max_jobs": SLOTS, "max_pause": 3}
_WORKER |= WEBHOOKS
_REDIS = (
    # A write is in the file before its reply is sent, which is enough to outlive kill -9.
    *("--appendonly", "yes", "--appendfsync", "no"),
    *("--auto-aof-rewrite-min-size", "16mb", "--repl-diskless-sync-delay", "0"),
)
_NEVER_MS = 10**9


class Deployment(ExitStack):
    """Its failovers lose no write, since the guarantees hold only while Redis keeps its data."""

    def start(self, folder):
        self.primary = self._serve(folder / "redis-a", *_REDIS)
        self.replica = self._serve(folder / "redis-b", *_REDIS)
        self.replica.client.replicaof("127.0.0.1", self.primary.port)
        self._commands = {server: server.command for server in (self.primary, self.replica)}
        config = folder / "sentinel.conf"
        config.touch()
        sentinel = self._serve(folder / "sentinel", "--sentinel", config=config)
        self._sentinel = sentinel.client
        self._tell_sentinel()
        self.sentinel_url = f"sentinel://127.0.0.1:{sentinel.port}/0?master_name=main"

        self.client_link = self.enter_context(Proxy(self.primary.port))
        self.worker_links = [self.enter_context(Proxy(self.primary.port)) for _ in range(2)]
        self.links = [self.client_link, *self.worker_links]
        self._urls = [*(link.url for link in self.worker_links), self.sentinel_url]
        self._fleet = Fleet(None, folder)
        self.callback(self._fleet.close)
        self.workers = [self._fleet.start(redis_url=url, **_WORKER) for url in self._urls]
        self._gateway_urls = [self.client_link.url, self.sentinel_url]
        self.gateways = [self._start_gateway(index) for index in range(2)]

    @property
    def server_name(self):
        info = self.primary.client.info("server")
        name = info.get("server_name", "redis")
        return f"{name} {info[f'{name}_version']}"

    def has_a_paused_job(self):
        return self.primary.client.exists("lmworker:queue:lmworker:parked")

    def replace_worker(self, index):
        self.workers[index] = self._fleet.start(redis_url=self._urls[index], **_WORKER)

    def replace_gateway(self, index):
        self.gateways[index] = self._start_gateway(index)

    def replace_dead_workers(self):
        dead = [worker for worker in self.workers if not worker.alive]
        for worker in dead:
            self.replace_worker(self.workers.index(worker))
        return dead

    def await_workers(self):
        """A worker that starts without Redis exits, as it should, so faults wait for this."""
        for worker in self.workers:
            worker.ready()

    def await_replica(self):
        until(self._replica_is_whole, 60, "the replica to have all the data")

    def start_primary(self):
        self.primary.command = self._commands[self.primary]
        self.primary.start()
        until(lambda: _answers(self.primary), 60, "Redis to load its data")

    def fail_over_by_command(self):
        """The old primary stays up as a replica, and open connections stay with it."""
        fail_over(self.primary, self.replica)
        self._swap_roles()

    def prepare_sentinel(self):
        self._tell_sentinel()  # or its view of the replica could be ten seconds old

        def sees_the_replica():
            replicas = self._sentinel.sentinel_slaves("main")
            return any(replica["master-link-status"] == "ok" for replica in replicas)

        until(sees_the_replica, what="Sentinel to see the replica")

    def fail_over_by_sentinel(self):
        """The primary is killed, Sentinel promotes the replica, and the address follows it."""
        old, new = self.primary, self.replica
        old.client.execute_command("CLIENT PAUSE", 60_000, "WRITE")
        written = _offset(old)
        until(lambda: _offset(new) >= written, what="the replica to catch up")
        old.kill()
        self._sentinel.sentinel_set("main", "down-after-milliseconds", 200)
        until(lambda: self._sentinel.sentinel_master("main")["port"] == new.port, 60, "Sentinel")
        self._swap_roles()
        old.command = [*self._commands[old], "--replicaof", "127.0.0.1", str(new.port)]
        old.start()

    def _start_gateway(self, index):
        hosts = WEBHOOKS["webhook_hosts"]
        return self._fleet.serve(
            "gateway", redis_url=self._gateway_urls[index], webhook_hosts=hosts
        )

    def _serve(self, *arguments, **options):
        server = RedisServer(*arguments, **options)
        self.callback(server.kill)
        return server

    def _swap_roles(self):
        self.primary, self.replica = self.replica, self.primary
        for link in self.links:
            link.point_at(self.primary.port)
        self._tell_sentinel()

    def _tell_sentinel(self):
        """It must not fail over by itself when Redis restarts, as that could lose writes."""
        with suppress(ResponseError):  # the first time, there is nothing to remove
            self._sentinel.sentinel_remove("main")
        self._sentinel.sentinel_monitor("main", "127.0.0.1", self.primary.port, 1)
        self._sentinel.sentinel_set("main", "down-after-milliseconds", _NEVER_MS)

    def _replica_is_whole(self):
        """After a full sync, its append-only file is of no use until it has been rewritten."""
        if not _answers(self.replica):
            return False
        info = self.replica.client.info()
        is_rewriting = info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]
        seen = self.primary.client.info("replication").get("slave0", {})
        is_linked = info["master_link_status"] == "up" and seen.get("state") == "online"
        return is_linked and not is_rewriting


def _offset(server):
    return server.client.info("replication")["master_repl_offset"]


def _answers(server):
    with suppress(RedisError):
        return server.client.ping()
