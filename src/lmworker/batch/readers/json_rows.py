"""The rows of JSON Lines or of one JSON array, and which of a row's keys are its user's own."""

import difflib
import functools
import re
from collections.abc import Iterator
from pathlib import Path

from lmworker.dialects.completions.shapes import ChatOptions
from lmworker.errors import ConfigError
from lmworker.protocol.lines import Line, read_blocks, read_lines
from lmworker.protocol.requests import EnqueueFields
from lmworker.protocol.results import Reply
from lmworker.protocol.task_table import Task

_MARK = re.compile(r'[\[\]{},]|"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)', re.DOTALL)
"""What gives JSON its structure. A string at the end of the text may be unfinished."""
_OPTIONS_ELSEWHERE = {
    *("system", "instructions", "temp", "max_new_tokens", "max_length", "max_output_tokens"),
    *("do_sample", "num_beams", "best_of", "stop_sequences", "schema", "functions", "suffix"),
    *("guided_json", "guided_choice", "guided_regex", "extra_body", "sampling_params"),
    *(ChatOptions.__annotations__.keys() - {"user"}),
}
"""Whoever writes one of these expects it to change the answer."""


def json_rows(path: Path, encoding: str, longest: int) -> Iterator[Line]:
    """Each row's text, cut to `longest + 1` characters."""
    start = next(filter(None, map(str.strip, read_blocks(path, encoding))), "")
    if start.startswith("["):
        return _members(path, read_blocks(path, encoding), longest)
    if start.partition("\n")[0].strip() == "{":
        raise _neither(path)
    return (line for line in read_lines(path, encoding, longest) if line.text.strip())


def _members(path: Path, blocks: Iterator[str], longest: int) -> Iterator[Line]:
    line = 1
    depth = 0
    is_closed = False
    held: list[str] = []  # the member so far
    size = 0
    reopening = ""  # puts the scan back inside a string that a block has cut
    for block in blocks:
        if is_closed and block.strip("\x1a \t\n"):
            raise _neither(path)
        text = reopening + block
        start = len(reopening)
        reopening = ""
        for mark in _MARK.finditer(text + " "):
            if mark.end() > len(text):
                body = text[mark.start() + 1 :]
                is_escaping = (len(body) - len(body.rstrip("\\"))) % 2
                reopening = '"\\' if is_escaping else '"'
                break
            depth += (mark[0] in "[{") - (mark[0] in "]}")
            is_closed = depth == 0
            if is_closed or (depth == 1 and mark[0] in "[,"):
                member = "".join([*held, text[start : mark.start()]])
                if stripped := member.lstrip():
                    blank_lines = member.count("\n", 0, len(member) - len(stripped))
                    yield Line(line + blank_lines, stripped[: longest + 1])
                line += member.count("\n")
                held = []
                size = 0
                start = mark.end()
            if is_closed:
                if text[start:].strip("\x1a \t\n"):
                    raise _neither(path)
                break
        if size <= longest:
            held.append(text[start:])
            size += len(held[-1])
    if not is_closed:
        raise ConfigError(f"{path} ends before its JSON array does, after line {line}")


def _neither(path: Path) -> ConfigError:
    return ConfigError(f"{path} should have one whole JSON object on each line, or be one array")


@functools.lru_cache(1024)
def is_own_key(key: str, task: Task[Reply]) -> bool:
    """False for a field, and for a near miss of one, which validation then refuses."""
    fields = {*task.request.__annotations__, *EnqueueFields.__annotations__, *_OPTIONS_ELSEWHERE}
    if key in fields:
        return False
    spelt = re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", key[:64].strip()).lower()
    if spelt.endswith("_id") and spelt not in ("custom_id", "job_id"):
        return True
    return not difflib.get_close_matches(spelt, [*fields, "custom_id"], 1, 0.85)
