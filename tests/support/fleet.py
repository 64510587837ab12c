"""Worker processes, and the clients that talk to them."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from celery import Celery

from lmworker import Client
from lmworker.journal import worker_registry
from lmworker.transport.connection import Connection
from tests.support.servers import RedisServer
from tests.support.waiting import free_port, is_listening, until

ROOT = Path(__file__).parents[2]
SCRIPTED = [sys.executable, "-m", "tests.support.scripted"]
LMWORKER = [sys.executable, "-m", "lmworker"]


class WorkerProcess:
    def __init__(self, command, environment, log_path):
        self.name, self._log_path = environment.get("LMWORKER_NAME"), log_path
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                command, env={**os.environ, **environment}, cwd=ROOT, stdout=log, stderr=log
            )

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def alive(self):
        return self.process.poll() is None

    def ready(self):
        until(lambda: " is ready " in self.log or not self.alive, 200, "the worker to be ready")
        assert " is ready " in self.log, self.log
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def exit_code(self, seconds=30):
        return self.process.wait(seconds)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Fleet:
    def __init__(self, url, folder):
        self.url, self.folder = url, folder
        self.workers, self._open = [], []

    def start(self, command=SCRIPTED, step=0.01, load=0, **settings):
        """A worker, which may not be ready yet."""
        name = f"w{len(self.workers)}"
        own = {"lease": 1.5, "model": "scripted", "name": f"{name}@test"}
        settings = {"redis_url": self.url, **own, **settings}
        environment = {f"LMWORKER_{key.upper()}": str(value) for key, value in settings.items()}
        environment.update(SCRIPTED_STEP_SECONDS=str(step), SCRIPTED_LOAD_SECONDS=str(load))
        self.workers.append(WorkerProcess(command, environment, self.folder / f"{name}.log"))
        return self.workers[-1]

    def worker(self, **options):
        return self.start(**options).ready()

    def serve(self, name, **settings):
        """Flower, the exporter or the gateway, once it listens. Its address is its `url`."""
        port = settings.setdefault(f"{name}_port", free_port())
        service = self.start([*LMWORKER, name], **settings)
        service.port, service.url = port, f"http://127.0.0.1:{port}"
        until(lambda: is_listening(port) or not service.alive, 60, f"{name} to listen")
        assert service.alive, service.log
        return service

    def command(self, *arguments, **options):
        """One of the commands that end by themselves."""
        environment = {**os.environ, "LMWORKER_REDIS_URL": self.url}
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        return subprocess.run([*LMWORKER, *map(str, arguments)], env=environment, **options)

    def status(self):
        with closing(Connection(self.url, "lmworker", 0)) as connection:
            return connection.run(worker_registry.fleet_status("lmworker"))

    def named(self, name):
        return next(worker for worker in self.workers if worker.name == name)

    def client(self, **settings):
        self._open.append(Client(self.url, **settings))
        return self._open[-1]

    def celery(self):
        """A stock client, as one that has never installed lmworker would make it."""
        self._open.append(Celery(broker=self.url, backend=self.url, set_as_current=False))
        return self._open[-1]

    def close(self):
        for worker in self.workers:
            worker.kill()
        for client in self._open:
            if isinstance(client, Celery):
                # An AsyncResult unsubscribes as it is collected, for 20 s if its Redis is gone.
                client.backend.result_consumer.cancel_for = lambda task_id: None
            client.close()


@contextmanager
def temporary_fleet():
    """A fleet with a Redis and a folder of its own."""
    with tempfile.TemporaryDirectory() as name:
        server = RedisServer(Path(name, "redis"))
        try:
            with closing(Fleet(server.url, Path(name))) as fleet:
                yield fleet
        finally:
            server.kill()


def await_tokens(job, count):
    """Read a job's events until it has this many tokens, and return them."""
    seen = []
    for event in job.events(timeout=30):
        seen.append(event)
        if sum(len(event.token_ids) for event in seen if event.type == "chunk") >= count:
            return seen
    raise AssertionError(f"the job ended first: {seen[-1]}")
