"""The example scripts, run as their first lines say."""

import os
import shutil
import subprocess
import sys

from tests.support.fleet import ROOT
from tests.support.servers import need


def printed(fleet, command, **options):
    fleet.worker()
    environment = {**os.environ, "LMWORKER_REDIS_URL": fleet.url}
    return subprocess.check_output(command, env=environment, text=True, timeout=60, **options)


def test_the_stock_celery_client(fleet):
    hidden = "import runpy, sys; sys.modules['lmworker'] = None; runpy.run_path(sys.argv.pop(1))"
    output = printed(fleet, [sys.executable, "-c", hidden, ROOT / "examples/stock_celery.py", "Hi"])
    assert ("é" in output, output.endswith("\n[256 tokens]\n")) == (True, True)


def test_the_node_script(fleet, tmp_path):
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "node")
    subprocess.run([need("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
    output = printed(fleet, [need("node"), "stream.js", "Hi"], cwd=folder)
    assert ("é" in output, output.endswith("\n[256 tokens]\n")) == (True, True)
