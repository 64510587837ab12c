"""`lmworker batch`, and the files that it reads."""

import json
import signal
import tracemalloc

import pytest
from openai.types.chat import ChatCompletion

from lmworker import ConfigError
from lmworker.batch.ledger import Ledger, Request
from lmworker.batch.rows import Source
from tests.support.fleet import LMWORKER
from tests.support.waiting import until

CLEAN = 'custom_id,prompt,temperature,note\na,"Héllo, ""you""",0.5,=1+1\nb,"Two\nlines",,\n'


@pytest.fixture
def rows(tmp_path):
    def read(content, name="in.csv", **options):
        (path := tmp_path / name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        source = Source(path, 1000, **options)
        source.check()
        return [
            (r.line, r.error.message) if r.error else (r.custom_id, r.fields, r.columns)
            for r in source
        ]

    return read


def asked(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").rstrip(),
        "Custom ID\t Prompt \ttemperature\tnote\r\n"
        'a\t"Héllo, ""you"""\t0.5\t=1+1\r\nb\t"Two\nlines"'.encode("utf-16"),
        "sep=;\nMy prompts;;;\n;;;\ncustom_id;prompt;temperature;note;;\n"
        'a;"Héllo, ""you""";0,5;=1+1;;\n;;;\nb;"Two\nlines"\n\x1a',
    ],
    ids=["clean", "windows", "old mac", "unicode text", "european"],
)
def test_a_table_reads_the_same_however_it_was_saved(rows, content):
    first = ("a", asked('Héllo, "you"', temperature=0.5), {"note": "=1+1"})
    assert rows(content) == [first, ("b", asked("Two\nlines"), {})]


def test_a_bad_row_names_its_line_and_spares_the_rest(rows):
    text = (
        'prompt,seed\n"open,1\nfine,2.0\na, b,3\n,4\nx,"1,000"\nx,many\ncaf\xe9,1\n'
        + "y" * 2000
        + "\nlast,"
    )
    found = rows(text.encode("latin-1"))
    causes = [
        "a quote is not closed",
        "3 cells under 2",
        "prompt: is empty",
        "seed: 1,000 may be",
        "seed: 'many'",
        "not utf-8",
        "",
    ]
    bad = [row for row in found if len(row) == 2]
    assert [
        (line, said.startswith(cause)) for (line, said), cause in zip(bad, causes, strict=True)
    ] == [(n, True) for n in (2, 4, 5, 6, 7, 8, 9)]
    assert "longer than 1000" in bad[-1][1]
    assert [row for row in found if len(row) == 3] == [
        ("2", asked("fine", seed=2), {}),
        ("9", asked("last"), {}),
    ]
    assert rows("prompt\na\0")[0][1].startswith("has a NUL")
    for encoding in ("windows-1252", "latin-1", "utf-8-sig"):
        saved = "prompt\ncafé, please".encode(encoding)
        assert rows(saved, encoding=encoding) == [("1", asked("café, please"), {})]
    with pytest.raises(ConfigError, match="'base64' is unknown"):
        rows("prompt\na", encoding="base64")
    assert rows("a \r\n\r\n b\u2028c".encode("utf-16"), "in.txt") == [
        ("1", asked("a"), {}),
        ("2", asked("b\u2028c"), {}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "question\nHi", "no column is named 'prompt'"),
        ("in.csv", "prompt,Prompt\na,b", "two columns are named"),
        ("in.xlsx", b"PK\x03\x04\x14\x00", "cannot be read as XLSX"),
        ("in.xls", b"\xd0\xcf\x11\xe0\x00", "is not text"),
        ("in.parquet", "prompt\nHi", "cannot be read as Parquet"),
        ("in.json", '[{"prompt": "a"},', "ends before its JSON array does"),
        ("in.json", '["a"]\n["b"]', "one whole JSON object on each line"),
        ("in.json", '{\n"prompt": "a"}', "one whole JSON object on each line"),
        ("in.txt", '{"prompt": "a"}', "looks like JSON Lines"),
        ("in.txt", "\n", "is empty"),
        ("in.csv", "prompt,seed\n,\n", "has no rows"),
    ],
)
def test_a_file_that_is_wrong_as_a_whole_is_refused(rows, name, content, cause):
    with pytest.raises(ConfigError, match=cause):
        rows(content, name)


def test_both_kinds_of_line_are_answered_and_a_second_run_does_only_the_failed(
    fleet, model, redis, tmp_path
):
    body = {"model": "scripted", **asked("b"), "n": 2}
    lines = [
        {"custom_id": "own", "prompt": "a", "max_tokens": 5},
        {"custom_id": "theirs", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"custom_id": "wrong", "prompt": "c", "top_p": 7},
        {"custom_id": "own", "prompt": "d"},
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join([*map(json.dumps, lines), "{oops"]))
    run = fleet.command("batch", source, "--output", output, "--max-tokens", 10)
    assert run.returncode == 1
    for said in (
        "Line 3: invalid_request: top_p",
        "'own' is on line 1 too",
        "Line 5: ",
        "2 of 5 done, 3 failed",
    ):
        assert said in run.stderr
    by_line = {each["line"]: each for each in entries(output)}
    reply = ChatCompletion(**by_line[2]["response"]["body"])
    assert (by_line[1]["result"]["text"], [c.message.content for c in reply.choices]) == (
        "Hello",
        ["Hello from"] * 2,
    )
    assert (len(by_line), redis.keys("*job:*")) == (5, [])

    lines[2]["top_p"] = 0.7
    source.write_text("\n".join(map(json.dumps, lines[:3])))
    output.write_bytes(
        (output.read_text() + '{"v": 1, "custom_id": "cut')
        .replace("\n", "\r\n")
        .encode("utf-8-sig")
    )
    run = fleet.command("batch", source, "--output", output, "--max-tokens", 10)
    assert (run.returncode, run.stderr, len(model.requests)) == (0, "3 of 3 done (2 before)\n", 4)
    assert sorted(each["custom_id"] for each in entries(output)) == ["own", "theirs", "wrong"]

    kept = output.read_text()
    run = fleet.command("batch", source, "--output", output, "--max-tokens", 11)
    assert ("from another request" in run.stderr, output.read_text().startswith(kept)) == (
        True,
        True,
    )
    (notes := tmp_path / "notes.txt").write_text("Mine")
    for target, cause in (
        (notes, "left as it is"),
        (source, "FILE itself"),
        (tmp_path / "no/such", "cannot write"),
    ):
        assert cause in fleet.command("batch", source, "--output", target).stderr
    assert notes.read_text() == "Mine"


def test_an_unreadable_row_takes_no_other_rows_id_and_no_column_misleads(fleet, model, tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("id,prompt,Model\n2,a,big\n7,b,big,stray\n")
    for said in ("'Model' is only copied to the output. --model sets that.", "(1 before)"):
        assert said in fleet.command("batch", source, "--output", output).stderr
        assert {each["line"]: each["custom_id"] for each in entries(output)} == {2: "2", 3: None}
    run = fleet.command("batch", source, "--output", output, "--queue", "other")
    assert "from another request" in run.stderr


def test_a_flag_for_logprobs_reaches_openais_lines(fleet, model, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"model": "scripted", **asked("a")}
    source.write_text(json.dumps({"url": "/v1/chat/completions", "body": body}))
    assert fleet.command("batch", source, "--output", output, "--logprobs", 1).returncode == 0
    [choice] = ChatCompletion(**entries(output)[0]["response"]["body"]).choices
    assert len(choice.logprobs.content[0].top_logprobs) == 1


@pytest.mark.parametrize(("number", "repeats"), [(signal.SIGINT, 4), (signal.SIGKILL, 0)])
def test_an_interrupted_run_goes_on_where_it_was(fleet, model, redis, tmp_path, number, repeats):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("".join(f"row {n}.\n" for n in range(30)))
    for n in range(10, 14):
        model.reply("Slow", after_pause="ly", when=f"row {n}.")
    command = ["batch", str(source), "--output", str(output), "--in-flight", "4"]
    run = fleet.start([*LMWORKER, *command])
    until(lambda: (len(model.requests), len(entries(output))) == (14, 10))
    assert "another run is writing" in fleet.command(*command).stderr
    tickets = [json.loads(redis.hget(key, "ticket")) for key in redis.keys("*:record")]
    assert {ticket["properties"]["priority"] for ticket in tickets} == {9}
    assert len(model.requests) == 14
    run.signal(number)
    assert run.exit_code() == (130 if repeats else -number)
    assert len(redis.keys("*:record")) == 4 - repeats
    model.resume()
    assert fleet.command(*command).returncode == 0
    assert sorted(int(each["custom_id"]) for each in entries(output)) == list(range(1, 31))
    assert len(model.requests) == 30 + repeats


def test_reading_and_resuming_hold_no_row(tmp_path):
    def peak(count):
        source, output = tmp_path / f"{count}.csv", tmp_path / f"{count}.jsonl"
        source.write_text("prompt,note\n" + f"{'Tell me a story. ' * 10},x\n" * count)
        tracemalloc.start()
        for is_done in (False, True):
            with Ledger(output) as ledger:
                for row in Source(source, 1000):
                    assert ledger.has(row.custom_id, Request("hash"), row.line) == is_done
                    if not is_done:
                        ledger.write(
                            {"custom_id": row.custom_id, "request_hash": "hash", "error": None}
                        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(6000) < peak(2000) + 100_000


def test_a_job_left_with_another_request_for_its_row_is_replaced(fleet, model, redis, tmp_path):
    """As when a run was killed, and the next release translates the row differently."""
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("Hi")
    model.reply("Old", after_pause="")
    command = ["batch", str(source), "--output", str(output)]
    run = fleet.start([*LMWORKER, *command])
    until(lambda: model.requests)
    run.kill()
    [record] = redis.keys("*:record")
    assert redis.hset(record, "digest", "another") == 0
    model.reply("New")
    assert fleet.command(*command).returncode == 0
    assert entries(output)[0]["result"]["text"] == "New"
