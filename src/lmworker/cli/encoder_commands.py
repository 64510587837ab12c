"""`lmworker embed` and `lmworker rerank`."""

import json
from typing import Any

import click

from lmworker.cli.connecting import client_for
from lmworker.cli.flags import field_flags, given_fields, json_flag, model_flag, settings_flags
from lmworker.cli.prompts import read_stdin
from lmworker.cli.tables import table
from lmworker.client.encoding_call import TIMEOUT
from lmworker.protocol.requests import EmbedFields, RerankFields
from lmworker.settings import ClientSettings

_SHARED_FLAGS = ("truncate", "prompt_name", "tenant")
_SHOWN_CHARACTERS = 80
_wait_flag = click.option("--wait", type=float, default=TIMEOUT, help="Seconds to wait (600).")


@click.command()
@click.argument("texts", nargs=-1, required=True)
@field_flags(EmbedFields, [*_SHARED_FLAGS, "dimensions", "normalize"])
@json_flag
@_wait_flag
@model_flag
@settings_flags(ClientSettings)
def embed(texts: tuple[str, ...], as_json: bool, wait: float, **given: Any) -> None:
    """Print each text's vector as a line of JSON. With -, each line of standard input is a text."""
    with client_for(given) as client:
        result = client.embed(input=_read(texts), timeout=wait, **given_fields(given))
    print(result.model_dump_json() if as_json else "\n".join(map(json.dumps, result.embeddings)))


@click.command()
@click.argument("query")
@click.argument("documents", nargs=-1, required=True)
@field_flags(RerankFields, [*_SHARED_FLAGS, "top_n", "max_tokens_per_doc"])
@json_flag
@_wait_flag
@model_flag
@settings_flags(ClientSettings)
def rerank(
    query: str, documents: tuple[str, ...], as_json: bool, wait: float, **given: Any
) -> None:
    """Print the documents, best first. With -, each line of standard input is a document."""
    texts = _read(documents)
    with client_for(given) as client:
        result = client.rerank(query=query, documents=texts, timeout=wait, **given_fields(given))
    rows: list[list[object]] = [["INDEX", "SCORE", "DOCUMENT"]]
    for each in result.results:
        start = " ".join(texts[each.index].split())[:_SHOWN_CHARACTERS]
        rows.append([each.index, f"{each.relevance_score:.4f}", start])
    print(result.model_dump_json() if as_json else table(rows))


def _read(texts: tuple[str, ...]) -> list[str]:
    return read_stdin().removesuffix("\n").split("\n") if texts == ("-",) else list(texts)


COMMANDS = [embed, rerank]
