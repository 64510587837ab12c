"""The faults. Each is a method of `Storm`, and notes when it began and ended."""

import itertools
import signal
import time
from contextlib import contextmanager, suppress

from lmworker import Client
from tests.long.chaos import cases
from tests.long.chaos.deployment import LEASE, SLOTS
from tests.long.chaos.load import PATIENCE
from tests.support.checker import Disturbance
from tests.support.waiting import until

FAULTS = (
    *("kill", "kill_gateway", "freeze", "sigterm", "killer_job", "bad_requests", "crowd"),
    *("restart_redis", "full_redis", "failover_by_command", "failover_by_sentinel"),
    *("partition_worker", "partition_clients", "partition_all", "slow_worker", "slow_clients"),
)


class Storm:
    def __init__(self, rng, deployment, load, disturbances, longest):
        """`longest` is the most seconds that a fault is kept up."""
        self._rng, self._deployment, self._load = rng, deployment, load
        self._disturbances, self._longest = disturbances, longest
        self._numbers = itertools.count()

    def deal(self, name):
        self._name = name
        self._deployment.await_workers()
        self._deployment.await_replica()
        getattr(self, name)()

    def kill(self):
        index, worker = self._any_worker()
        with self._disturbing():
            worker.kill()
        self._deployment.replace_worker(index)

    def kill_gateway(self):
        """It is in the middle of a stream if one comes in time, and a worker dies with it."""
        ports = [gateway.port for gateway in self._deployment.gateways]
        index = self._rng.randrange(len(ports))
        with suppress(AssertionError, ValueError):
            streams = self._load.web.long_streams
            index = ports.index(until(lambda: list(streams.values()), 10)[0])
        with self._disturbing():
            self._deployment.gateways[index].kill()
            self.kill()
            self._deployment.replace_gateway(index)

    def freeze(self):
        _, worker = self._any_worker()
        with self._disturbing():
            worker.signal(signal.SIGSTOP)
            self._keep_it_up()
            worker.signal(signal.SIGCONT)

    def sigterm(self):
        index, worker = self._any_worker()
        with self._disturbing():
            worker.signal(signal.SIGTERM)
        self._deployment.replace_worker(index)
        assert worker.exit_code() == 0, worker.log[-2000:]

    def killer_job(self):
        def has_ended():
            self._deployment.replace_dead_workers()
            return ended.done()

        with self._disturbing():
            ended = self._load.add(cases.killer(self._rng, f"killer-{next(self._numbers)}"))
            until(has_ended, PATIENCE, "the killer to end")
            self._deployment.await_workers()

    def bad_requests(self):
        """These cost only their sender, so they are no excuse for any other job."""
        self._deployment.primary.client.lpush("lmworker", *cases.garbage(self._rng))
        self._load.add(cases.large_and_wrong(self._rng, f"wrong-{next(self._numbers)}")).result()

    def crowd(self):
        """One tenant takes every slot, so that others pause its jobs. Then a worker dies."""

        def all_have_ended():
            operator.cancel_all("hog")
            return all(end.done() for end in ends)

        count = SLOTS * len(self._deployment.workers)
        with self._disturbing(), Client(self._deployment.client_link.url) as operator:
            ends = [self._load.add(cases.hog(f"hog-{next(self._numbers)}")) for _ in range(count)]
            until(self._deployment.has_a_paused_job, PATIENCE, "a job to be paused")
            self._keep_it_up()
            self.kill()
            until(all_have_ended, PATIENCE, "the tenant's jobs to be cancelled")

    def restart_redis(self):
        with self._disturbing():
            self._deployment.primary.kill()
            self._keep_it_up()
            self._deployment.start_primary()

    def full_redis(self):
        redis = self._deployment.primary.client
        with self._disturbing():
            redis.config_set("maxmemory", int(redis.info("memory")["used_memory"] * 0.5))
            self._keep_it_up()
            redis.config_set("maxmemory", 0)

    def failover_by_command(self):
        with self._disturbing():
            self._deployment.fail_over_by_command()

    def failover_by_sentinel(self):
        self._deployment.prepare_sentinel()
        with self._disturbing():
            self._deployment.fail_over_by_sentinel()

    def partition_worker(self):
        with self._disturbing():
            self._partition([self._rng.choice(self._deployment.worker_links)])

    def partition_clients(self):
        with self._disturbing(cuts_off_readers=True):
            self._partition([self._deployment.client_link])

    def partition_all(self):
        """Those who come by Sentinel have no proxy. To them, a frozen Redis is cut off."""
        process = self._deployment.primary.process
        with self._disturbing():
            process.send_signal(signal.SIGSTOP)
            self._partition(self._deployment.links)
            process.send_signal(signal.SIGCONT)

    def slow_worker(self):
        with self._disturbing():
            self._throttle(self._rng.choice(self._deployment.worker_links))

    def slow_clients(self):
        with self._disturbing(cuts_off_readers=True):
            self._throttle(self._deployment.client_link)

    def _partition(self, links):
        """At its end, what was on its way either arrives late or is lost."""
        for link in links:
            link.partition()
        self._keep_it_up()
        is_lost = self._rng.random() < 0.5
        for link in links:
            if is_lost:
                link.reset()
            link.heal()

    def _throttle(self, link):
        link.throttle(self._rng.choice([10_000, 30_000, 100_000]))
        self._keep_it_up()
        link.throttle(None)

    def _any_worker(self):
        return self._rng.choice(list(enumerate(self._deployment.workers)))

    def _keep_it_up(self):
        time.sleep(self._rng.uniform(LEASE / 2, self._longest))

    @contextmanager
    def _disturbing(self, **facts):
        disturbance = Disturbance(self._name, time.monotonic(), **facts)
        self._disturbances.append(disturbance)
        try:
            yield
        finally:
            disturbance.end = time.monotonic()
