"""The commands that a backend has, with no extra. The fuller tests of them need torch."""

import json

import pytest
from click.testing import CliRunner

from lmworker.cli import main


@pytest.mark.parametrize("name", sorted(main.commands))
def test_each_command_has_its_help(name):
    result = CliRunner().invoke(main, [name, "--help"])
    assert result.exit_code == 0
    assert "Options:" in result.output


def test_the_commands_reach_a_worker(fleet):
    fleet.worker()
    answer = fleet.command("generate", "--raw", "say:abc", "--stop", "c", "--json")
    assert json.loads(answer.stdout)["text"] == "ab"
    [worker] = json.loads(fleet.command("status", "--json").stdout)["workers"]
    assert worker["name"] == "w0@test"
    refused = fleet.command("generate", "x", "--top-p", "2")
    assert refused.returncode == 1
    assert "top_p" in refused.stderr
