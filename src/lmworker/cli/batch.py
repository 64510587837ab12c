"""`lmworker batch`."""

import asyncio
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from lmworker.batch.answers import CUT_OFF, Answered
from lmworker.batch.ledger import Ledger
from lmworker.batch.rows import FORMATS, TABLES, Row, Source, with_tables_extra
from lmworker.batch.run import Batch
from lmworker.batch.table_ledger import TableLedger
from lmworker.batch.template import Template
from lmworker.batch.writers import delimited
from lmworker.cli.flags import field_flags, given_fields, settings_flags, take_settings
from lmworker.cli.prompts import GENERATE_FLAGS
from lmworker.client.router import Router
from lmworker.errors import ConfigError, Error
from lmworker.protocol.requests import EmbedFields, EnqueueFields
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import EMBED, GENERATE, Task
from lmworker.protocol.validation import validate, validate_partial
from lmworker.settings import ClientSettings

_OF_THE_SOURCE = ("format", "encoding", "prompt_column", "system", "raw", "sheet")
_EMBED_FLAGS = ("truncate", "prompt_name", "dimensions", "normalize")
_QUEUE_FLAGS = ("priority", "expires")
_TASKS: dict[str, Task[Reply]] = {"generate": GENERATE, "embed": EMBED}
_NOT_WRITTEN = (".xls", ".xlsm", ".ods", ".numbers")
_LOWEST_PRIORITY = 9
_WIPE = "\r\x1b[K"


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--output",
    "-o",
    type=Path,
    required=True,
    metavar="FILE",
    help="A table if it is .csv, .tsv, .xlsx or .parquet, and otherwise JSON Lines.",
)
@click.option("--template", help="Each row's prompt, with {column} for each of its cells.")
@click.option("--format", type=click.Choice(FORMATS), help="FILE's format (by its extension).")
@click.option("--encoding", default="utf-8", help="FILE's, if it has no byte-order mark (utf-8).")
@click.option("--sheet", help="The sheet of an XLSX file (the first that has the columns).")
@click.option("--prompt-column", default="prompt", help="A table's column of prompts (prompt).")
@click.option("--system", help="A system message for the rows of a table or a text file.")
@click.option("--raw", is_flag=True, help="Continue those rows as written, with no chat template.")
@click.option(
    "--task", type=click.Choice(list(_TASKS)), default="generate", help="What to do with them."
)
@click.option("--model", help="The model for every row, in place of any that it names.")
@click.option(
    "--in-flight", type=click.IntRange(1, 10_000), default=256, help="Rows at once (256)."
)
@field_flags(EnqueueFields, [*GENERATE_FLAGS, *_QUEUE_FLAGS, "tenant"])
@field_flags(EmbedFields, _EMBED_FLAGS)
@settings_flags(ClientSettings)
def batch(file: Path, output: Path, model: str | None, in_flight: int, **given: Any) -> None:
    """Answer every row of FILE: CSV, XLSX, Parquet, JSON or text.

    Run again, it does what is missing. A field's flag is the default for rows that lack that field.
    """
    settings = take_settings(ClientSettings, given)
    options = {name: given.pop(name) for name in _OF_THE_SOURCE}
    if (template := given.pop("template")) is not None:
        options["template"] = Template(template)
    source = Source(file, settings.max_request_bytes, task=_TASKS[given.pop("task")], **options)
    defaults = given_fields(given)
    _check_files(file, output)
    notes = source.check()
    tasks = Counter(row.task for row in source)
    _check_defaults(defaults, tasks, settings)
    write_table = _writer_for(output, tasks.total())
    for note in notes:
        click.echo(note, err=True)
    progress = _Progress(tasks.total())

    async def run() -> None:
        router = Router(settings)
        try:
            models = await router.models()
            if model and models:
                await router.find(model)
            if not models or not (model or (await router.fleet()).is_served(settings.queue)):
                click.echo(f"No worker is up on the queue {settings.queue} yet.", err=True)
            with TableLedger(output) if write_table else Ledger(output) as ledger:
                fields = {"priority": _LOWEST_PRIORITY, **defaults}
                work = Batch(router, ledger, fields, model, progress.fault)
                await progress.follow(work, asyncio.create_task(work.run(source, in_flight)))
                if write_table and isinstance(ledger, TableLedger):
                    schema = defaults.get("json_schema")
                    ledger.write_table(lambda to: write_table(to, Answered(source, ledger, schema)))
        finally:
            await router.connection.close()

    asyncio.run(run())
    sys.exit(1 if progress.has_faults else 0)


def _check_files(file: Path, output: Path) -> None:
    if not file.is_file():
        raise ConfigError(f"{file} should be a plain file, as a second run reads it again")
    if output.exists() and output.samefile(file):
        raise ConfigError("is FILE itself", field="--output")
    if output.suffix.lower() in _NOT_WRITTEN:
        raise ConfigError(f"cannot be {output.suffix}", field="--output", hint="name it .xlsx")


def _check_defaults(
    defaults: dict[str, Any], tasks: Collection[Task[Reply]], settings: ClientSettings
) -> None:
    """A flag must suit every row's task."""
    for task in tasks:
        if others := defaults.keys() - {*task.request.__annotations__, *_QUEUE_FLAGS}:
            flag = f"--{min(others).replace('_', '-')}"
            raise ConfigError(f"does not apply to the rows that {task.name}", field=flag)
    for_embedding = {name: defaults[name] for name in _EMBED_FLAGS if name in defaults}
    validate(EmbedFields, {**for_embedding, "input": ""}, settings)
    validate_partial({k: v for k, v in defaults.items() if k not in for_embedding}, settings)


def _writer_for(output: Path, rows: int) -> Callable[[Path, Answered], None] | None:
    """None for JSON Lines, which are written as the rows end."""
    suffix = output.suffix.lower()
    if suffix not in TABLES:
        return None
    if TABLES[suffix] == "csv":
        return functools.partial(delimited.write, is_tabbed=suffix == ".tsv")
    module = with_tables_extra(f"writers.{TABLES[suffix]}")
    if rows > getattr(module, "MOST_ROWS", rows):
        raise ConfigError(f"XLSX holds {module.MOST_ROWS:,} rows", field="--output")
    write: Callable[[Path, Answered], None] = module.write
    return write


class _Progress:
    """One line on standard error: in place on a terminal, and every ten seconds elsewhere."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._began = time.monotonic()
        self.has_faults = False
        self._wipe = _WIPE if sys.stderr.isatty() else ""

    def fault(self, row: Row, error: Error) -> None:
        self.has_faults = True
        click.echo(f"{self._wipe}Line {row.line}: {error}", err=True)

    async def follow(self, work: Batch, running: asyncio.Task[None]) -> None:
        async def show() -> None:
            while True:
                await asyncio.sleep(0.2 if self._wipe else 10)
                click.echo(self._line(work), err=True, nl=not self._wipe)

        showing = asyncio.create_task(show())
        try:
            await running
        finally:
            showing.cancel()
            click.echo(self._line(work), err=True)
            if count := work.counts["cut_off"]:
                lines = ", ".join(map(str, work.cut_off_lines))
                more = " and more" if count > len(work.cut_off_lines) else ""
                click.echo(f"{count} {CUT_OFF}. Lines: {lines}{more}", err=True)

    def _line(self, work: Batch) -> str:
        done, failed, skipped = (work.counts[name] for name in ("done", "failed", "skipped"))
        line = f"{self._wipe}{done + skipped} of {self._total} done"
        if skipped:
            line += f" ({skipped} before)"
        if failed:
            line += f", {failed} failed"
        left = self._total - done - failed - skipped
        if done and left:
            seconds = round(left * (time.monotonic() - self._began) / (done + failed))
            line += f"; about {timedelta(seconds=seconds)} to go"
        return line
