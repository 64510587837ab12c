"""A real Redis on loopback."""

import os
import shutil
import subprocess

import pytest
import redis

from tests.support.waiting import free_port, is_listening, until


def need(program):
    """A program's path. Without it a test skips, except under CI, which installs it."""
    path = shutil.which(program)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not on PATH")
    return path


class RedisServer:
    def __init__(self, folder, *options, port=None, config=None):
        folder.mkdir(exist_ok=True)
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.command = [
            *(need("redis-server"), *([str(config)] if config else [])),
            *("--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(folder)),
            *("--logfile", str(folder / "redis.log"), *(() if config else ("--save", ""))),
            *options,
        ]
        self.client = redis.Redis(port=self.port, host="127.0.0.1", decode_responses=True)
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command)
        until(self._listening, what="Redis to listen")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listening(self):
        assert self.process.poll() is None, "Redis did not start"
        return is_listening(self.port)
