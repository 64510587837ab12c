"""How a prompt is given on the command line, and how its answer is printed."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from lmworker.cli.flags import Command, field_flags, given_fields, json_flag
from lmworker.client.blocking import Job
from lmworker.client.operations import text_of
from lmworker.errors import InvalidRequest
from lmworker.protocol.events import ChunkEvent, Event
from lmworker.protocol.requests import CONSTRAINTS, EnqueueFields, SamplingFields
from lmworker.settings import read_text

CHAT_FLAGS = ("primer", "tools", "reasoning_effort", "template_kwargs", "max_image_size")
GENERATE_FLAGS = (
    *SamplingFields.__annotations__,
    *(*CHAT_FLAGS, "tool_choice", *CONSTRAINTS, "logprobs"),
    *("timeout", "metadata", "cache", "cache_trim_tokens", "cache_salt", "adapter"),
)


def prompt_flags(command: Command) -> Command:
    """PROMPT, or a whole conversation from a file."""
    for decorate in (
        click.option(
            "--image",
            "images",
            type=Path,
            multiple=True,
            metavar="FILE",
            help="A picture. Can be repeated.",
        ),
        click.option("--system", help="A system message."),
        click.option("--messages", type=Path, metavar="FILE", help="A JSON list of messages."),
        click.argument("prompt", required=False),
    ):
        command = decorate(command)
    return command


def generate_flags(*more: str) -> Callable[[Command], Command]:
    """The flags of a command that streams an answer."""
    names = [*GENERATE_FLAGS, *more]
    raw = click.option("--raw", is_flag=True, help="Continue PROMPT as written, with no template.")

    def decorate(command: Command) -> Command:
        command = field_flags(EnqueueFields, names)(command)
        command = json_flag(command)
        command = raw(command)
        return prompt_flags(command)

    return decorate


def read_request(given: dict[str, Any], raw_field: str = "prompt") -> dict[str, Any]:
    """The request that the flags in `given` describe. A PROMPT of `-` is standard input."""
    prompt = given.pop("prompt")
    file = given.pop("messages")
    system = given.pop("system")
    raw = given.pop("raw", False)
    if (prompt is None) == (file is None):
        raise click.UsageError("Give either PROMPT or --messages.")
    if prompt == "-":
        prompt = read_stdin()
    if raw and (file or system):
        raise click.UsageError("--messages and --system need the chat template.")
    if raw:
        return {raw_field: prompt, **given_fields(given)}
    messages = _read_messages(file) if file else [{"role": "user", "content": prompt}]
    opening = [{"role": "system", "content": system}] if system else []
    return {"messages": opening + messages, **given_fields(given)}


def print_answer(job: Job, events: Iterable[Event], as_json: bool) -> None:
    """Stream an answer, or print its result as JSON once it has ended.

    Reasoning goes to standard error. Tool calls and logprobs follow the text, as lines of JSON.
    """
    printed = thinking = False
    try:
        for event in events:
            text = text_of(event)
            if isinstance(event, ChunkEvent) and event.reasoning and not as_json:
                click.echo(event.reasoning, err=True, nl=False)
                thinking = True
            if thinking and (text or not isinstance(event, ChunkEvent)):
                click.echo(err=True)
                thinking = False
            if text and not as_json:
                print(text, end="", flush=True)
                printed = True
    finally:
        if printed:
            print()
    result = job.result()
    if as_json:
        print(json.dumps({"job_id": job.id, **result.model_dump()}))
        return
    for line in (*(result.tool_calls or ()), *(result.logprobs or ())):
        print(json.dumps(line))
    if result.finish_reason != "stop":
        count = result.generation_tokens
        click.echo(f"[finish_reason: {result.finish_reason}, after {count} tokens]", err=True)


def read_stdin() -> str:
    """All of standard input, as text."""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise InvalidRequest("standard input is not UTF-8 text", field="prompt") from None


def _read_messages(file: Path) -> list[Any]:
    try:
        messages = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{file} is not JSON: {error}", field="messages") from None
    if not isinstance(messages, list):
        raise InvalidRequest(f"{file} should hold a JSON list of messages", field="messages")
    return messages
