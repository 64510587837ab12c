"""The client, from a shell."""

import json
from collections.abc import Iterator
from typing import Any

import click

from lmworker.cli.connecting import client_for, run_op
from lmworker.cli.flags import (
    field_flags,
    given_fields,
    json_flag,
    model_flag,
    settings_flags,
    take_settings,
)
from lmworker.cli.prompts import (
    CHAT_FLAGS,
    generate_flags,
    print_answer,
    prompt_flags,
    read_request,
)
from lmworker.client.blocking import Job
from lmworker.client.operations import PREFILL_TIMEOUT, TEXT_TIMEOUT, call
from lmworker.errors import WaitTimeout
from lmworker.journal.jobs import Jobs
from lmworker.protocol.events import Event
from lmworker.protocol.requests import CachePrefillFields, RenderFields, TokenizeFields
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import CALLS, Task
from lmworker.settings import ClientSettings

_QUIET_SECONDS = 5
_wait_flag = click.option(
    "--wait", type=float, default=TEXT_TIMEOUT, help="Seconds to wait for a worker (60)."
)


@click.command()
@generate_flags("retention", "job_id", "priority", "expires", "tenant", "webhook_url")
@click.option("--detach", is_flag=True, help="Print the job's id, and leave it running.")
@model_flag
@settings_flags(ClientSettings)
def generate(as_json: bool, detach: bool, **given: Any) -> None:
    """Enqueue PROMPT as a user's message, and stream the answer. Ctrl-C cancels the job."""
    with client_for(given) as client:
        job = client.generate(**read_request(given))
        if detach:
            print(json.dumps({"job_id": job.id}) if as_json else job.id)
            return
        try:
            print_answer(job, _events(job), as_json)
        except (KeyboardInterrupt, BrokenPipeError):
            job.cancel()
            raise


@click.command()
@prompt_flags
@field_flags(RenderFields, [*CHAT_FLAGS, "add_generation_prompt"])
@json_flag
@_wait_flag
@model_flag
@settings_flags(ClientSettings)
def render(as_json: bool, wait: float, **given: Any) -> None:
    """Print the prompt that the model would read for PROMPT as a user's message."""
    with client_for(given) as client:
        result = client.render(timeout=wait, **read_request(given))
    print(result.model_dump_json() if as_json else result.formatted_prompt)


@click.command()
@prompt_flags
@field_flags(TokenizeFields, [*CHAT_FLAGS, "add_generation_prompt", "add_special_tokens"])
@json_flag
@_wait_flag
@model_flag
@settings_flags(ClientSettings)
def tokenize(as_json: bool, wait: float, **given: Any) -> None:
    """Print the token ids of PROMPT as written, or of a conversation."""
    given["raw"] = not (given["messages"] or given["system"])
    with client_for(given) as client:
        result = client.tokenize(timeout=wait, **read_request(given, raw_field="text"))
    print(result.model_dump_json() if as_json else " ".join(map(str, result.token_ids)))


@click.command()
@click.argument("name")
@prompt_flags
@click.option("--raw", is_flag=True, help="Take PROMPT as written, with no template.")
@field_flags(
    CachePrefillFields, [*CHAT_FLAGS, "base", "trim_to_tokens", "cache_salt", "tenant", "adapter"]
)
@json_flag
@click.option("--wait", type=float, default=PREFILL_TIMEOUT, help="Seconds to wait for it (600).")
@model_flag
@settings_flags(ClientSettings)
def cache_prefill(as_json: bool, wait: float, **given: Any) -> None:
    """Compute a prefix once, and save it as NAME for `generate --cache NAME`."""
    if given["system"] and not given["messages"] and given["prompt"] is None:
        given["prompt"] = ""
    with client_for(given) as client:
        result = client.cache_prefill(timeout=wait, **read_request(given))
    print(result.model_dump_json() if as_json else f"Saved {result.token_count} tokens.")


def _plain_command(task: Task[Reply]) -> click.Command:
    """For a task with no command of its own: each field is a flag, and the result is JSON."""

    @click.command(task.name.replace("_", "-"), help=f"{task.summary} Prints JSON.")
    @field_flags(task.request, task.request.__annotations__)
    @_wait_flag
    @model_flag
    @settings_flags(ClientSettings)
    def command(wait: float, **given: Any) -> None:
        settings = take_settings(ClientSettings, given)
        result = run_op(settings, call(Jobs(settings), task, given_fields(given), wait), wait)
        print(result.model_dump_json())

    return command


COMMANDS = [generate, render, tokenize, cache_prefill]
_OWN_NAMES = {str(command.name).replace("-", "_") for command in COMMANDS}
COMMANDS += [_plain_command(task) for task in CALLS if task.name not in _OWN_NAMES]


def _events(job: Job) -> Iterator[Event]:
    try:
        next(job.events(timeout=_QUIET_SECONDS))
    except WaitTimeout:
        ahead = job.position().ahead
        behind = f", behind about {ahead} more" if ahead else ""
        click.echo(f"Job {job.id} is waiting for a worker{behind}.", err=True)
    return job.events()
