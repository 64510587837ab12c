"""A table in, and a table out."""

import csv
import json
import random
import zipfile
from datetime import UTC, date, datetime
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from lmworker import cli
from lmworker.batch.readers import json_rows
from lmworker.batch.rows import Source

SCHEMA = json.dumps(
    {"type": "object", "properties": {"topic": {"type": "string"}, "urgent": {"type": "boolean"}}}
)
TEMPLATE = ("--template", "Classify {{it}}: {Subject} / {ticket id} / {opened}")


@pytest.fixture
def batch(scripted_worker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, output, *flags, exit_code=0):
        arguments = ["batch", source, "-o", output, *flags, "--redis-url", scripted_worker.url]
        done = CliRunner().invoke(cli.main, arguments)
        assert done.exit_code == exit_code, (done.output, done.exception)
        return done.stderr

    return run


def prompts(worker):
    return sorted(request["messages"][-1]["content"] for request in worker.requests)


def save_tickets():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Tickets")
    sheet.append(["Exported on Monday"])
    sheet.append(["Ticket ID", "Subject", None, "Opened", "Topic"])
    sheet.append([7, "Lost {key} </s>", "x", date(2026, 3, 4), "old"])
    sheet.append([])
    sheet.append(["0012", "=1+1", None, datetime(2026, 3, 4, 9, 30)])
    sheet["A3"].number_format = "00000"
    book.save("in.xlsx")


def csv_rows(name, **options):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, **options))


def test_a_workbook_keeps_its_cells_and_gains_a_column_for_each_property(batch, scripted_worker):
    save_tickets()
    for _ in range(3):
        scripted_worker.reply('{"topic": "=SUM(A1)\\u0007", "urgent": true}', when="Lost")
    scripted_worker.default_reply = '{"topic": "-5", "urgent": false}'
    for output in ("out.xlsx", "out.csv", "out.parquet"):
        assert "sheet 'Tickets'" in batch("in.xlsx", output, *TEMPLATE, "--json-schema", SCHEMA)
    assert prompts(scripted_worker)[::3] == [
        "Classify {it}: =1+1 / 0012 / 2026-03-04 09:30:00",
        "Classify {it}: Lost {key} </s> / 00007 / 2026-03-04",
    ]

    head, first, second = openpyxl.load_workbook("out.xlsx").active.iter_rows()
    names = ["Ticket ID", "Subject", None, "Opened", "Topic", "topic_answer", "urgent", "answer"]
    assert [cell.value for cell in head] == [*names, "finish_reason", "error"]
    assert [cell.value for cell in first[:7]] == [
        *(7, "Lost {key} </s>", "x", datetime(2026, 3, 4), "old", "=SUM(A1)_x0007_", True)
    ]
    assert (first[0].number_format, first[3].number_format) == ("00000", "yyyy-mm-dd")
    assert [cell.value for cell in second[:2]] == ["0012", "=1+1"]
    assert "f" not in {cell.data_type for cell in (*first, *second)}

    assert [cells[:7] for cells in csv_rows("out.csv")[1:]] == [
        ["00007", "Lost {key} </s>", "x", "2026-03-04", "old", "'=SUM(A1)\a", "true"],
        ["0012", "'=1+1", "", "2026-03-04 09:30:00", "", "-5", "false"],
    ]
    table = pq.read_table("out.parquet").to_pydict()
    assert (table["Ticket ID"], table["urgent"]) == (["00007", "0012"], [True, False])
    assert table["Opened"] == [datetime(2026, 3, 4), datetime(2026, 3, 4, 9, 30)]


def test_a_workbook_with_shared_strings_and_a_wrong_size_is_read_whole(tmp_path):
    book = openpyxl.Workbook()
    for value in ("prompt", 111, 222):
        book.active.append([value])
    book.save(tmp_path / "a.xlsx")
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    strings = "<si><r><t>Rich </t></r><r><t>text_x000D_</t></r><rPh><t>x</t></rPh></si>"
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    with (
        zipfile.ZipFile(tmp_path / "a.xlsx") as old,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new,
    ):
        new.writestr("xl/texts.xml", f'<sst xmlns="{main}">{strings}</sst>')
        for name in old.namelist():
            text = old.read(name).decode().replace('ref="A1:A3"', 'ref="A1:A1"')
            text = text.replace('t="n"><v>111<', 't="s"><v>0<')
            part = f'<Override PartName="/xl/texts.xml" ContentType="{kind}"/><Override'
            new.writestr(name, text.replace("<Override", part, 1))
    rows = Source(tmp_path / "b.xlsx", 1000, raw=True)
    assert [row.fields["prompt"] for row in rows] == ["Rich text\r", "222"]


def test_parquet_keeps_its_types_and_can_be_embedded(batch):
    table = pa.table(
        {
            "text": pa.array(["a cat", None, "a dog"]).dictionary_encode(),
            "at": pa.array([1, 2, 3], pa.timestamp("ns", "UTC")),
            "day": [datetime(2026, 1, 2, tzinfo=UTC)] * 3,
            "price": [Decimal("1.10")] * 3,
            "id": [2**60, 2**60, 5],
            "tags": [["x"], [], None],
        }
    )
    pq.write_table(table, "in.parquet", row_group_size=2)
    flags = ("--task", "embed", "--prompt-column", "text", "--dimensions", "4")
    assert "Line 2: invalid_request" in batch("in.parquet", "out.parquet", *flags, exit_code=1)
    out = pq.read_table("out.parquet")
    assert out.select(table.column_names).equals(pq.read_table("in.parquet"))
    assert [vector and len(vector) for vector in out["embedding"].to_pylist()] == [4, None, 4]
    batch("in.parquet", "out.xlsx", "--template", "{id}")
    cells = [cell.value for cell in openpyxl.load_workbook("out.xlsx").active[2]]
    assert cells[2:6] == ["2026-01-02 00:00:00+00:00", "1.10", str(2**60), '["x"]']


def test_a_second_run_sends_only_new_rows_and_spares_an_edited_output(
    batch, scripted_worker, tmp_path
):
    source = tmp_path / "in.csv"
    source.write_text("id;text\n007;a\n007;a\n+49 30;b, c\n")
    batch("in.csv", "out.csv", "--template", "{text}")
    source.write_text("id;text\n1;new\n+49 30;b, c\n007;a\n007;a\n")
    assert "4 of 4 done (3 before)" in batch("in.csv", "out.csv", "--template", "{text}")
    assert prompts(scripted_worker) == ["a", "a", "b, c", "new"]
    assert [cells[0] for cells in csv_rows("out.csv", delimiter=";")] == [
        "id",
        "1",
        "+49 30",
        "007",
        "007",
    ]

    for name in ("out.csv", "theirs.csv"):
        (tmp_path / name).write_text("my notes")
        assert "left as it is" in batch("in.csv", name, "--template", "{text}", exit_code=78)
        assert (tmp_path / name).read_text() == "my notes"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--template", "{subjct}"], "no column is named 'subjct'; did you mean 'Subject'?"),
        (["--template", "{subject} {zzz}"], "there is 'Ticket ID', 'Subject', 'Opened', 'Topic'"),
        (["--template", 'As {"a": 1}: {subject}'], "write {{ and }}"),
        (["--template", "Hello"], "names no column"),
        (["--template", "{subject}", "--raw"], "needs the chat template"),
        (["--template", "{subject}", "--sheet", "x"], "there is 'Sheet', 'Tickets'"),
        (["--template", "{subject}", "--task", "embed", "--seed", "1"], "--seed: does not apply"),
    ],
)
def test_a_wrong_command_is_refused_before_any_row_runs(
    batch, scripted_worker, tmp_path, flags, cause
):
    save_tickets()
    assert cause in batch("in.xlsx", "out.xlsx", *flags, exit_code=78)
    assert (scripted_worker.requests, [path.name for path in tmp_path.iterdir()]) == (
        [],
        ["in.xlsx"],
    )


def test_json_that_is_cut_off_is_named_in_every_run(batch, scripted_worker, tmp_path):
    (tmp_path / "in.txt").write_text("short\nlong\n")
    (tmp_path / "schema.json").write_text(SCHEMA, encoding="utf-16")
    scripted_worker.default_reply = '{"topic": "a very long one"}'
    flags = ("--json-schema", "schema.json", "--max-tokens", "9")
    for output in ("out.jsonl", "out.jsonl", "out.csv"):
        scripted_worker.reply("{}", when="short")
        assert "1 cut off before its JSON ended; raise --max-tokens. Lines: 2" in batch(
            "in.txt", output, *flags
        )
    assert csv_rows("out.csv")[2][:5] == ["long", "", "", '{"topic":', "length"]


def test_json_rows_as_other_programs_write_them(tmp_path):
    rows = [
        {"custom_id": 4.0, "prompt": "a", "max_tokens": 20.0, "seed": "7", "ignore_eos": "true"},
        {"prompt": "a", "label": [1], "prompt_id": 9, "url": "https://example.com"},
        *({"prompt": "a", name: 1} for name in ("max_token", "maxTokens", "max_new_tokens")),
    ]
    (path := tmp_path / "in.json").write_text(json.dumps(rows, indent=1))
    first, second, *others = Source(path, 1000)
    assert (
        json.dumps(first.fields)
        == '{"prompt": "a", "max_tokens": 20, "seed": 7, "ignore_eos": true}'
    )
    assert (first.custom_id, first.line, second.line) == ("4", 2, 9)
    assert second.columns == {"label": [1], "prompt_id": 9, "url": "https://example.com"}
    assert [row.columns for row in others] == [{}] * 3  # so their jobs are refused


def test_an_array_has_the_same_members_wherever_its_blocks_end():
    rng = random.Random(0)
    for _ in range(300):
        members = [
            {"".join(rng.choices('a"\\[]{},\n é', k=rng.randrange(6))): [at, {}]}
            for at in range(rng.randrange(4))
        ]
        text = json.dumps(members, indent=rng.choice([None, 1]), ensure_ascii=False) + "\n"
        size = rng.randrange(1, 9)
        blocks = (text[at : at + size] for at in range(0, len(text), size))
        assert [json.loads(line.text) for line in json_rows._members("in", blocks, 999)] == members


def test_neither_a_cell_nor_a_title_passes_for_the_header(batch, scripted_worker, tmp_path):
    (tmp_path / "in.csv").write_text("id,message,channel\n1,Refund,email\n2,Crash,text\n3,a,b\n")
    assert "no column is named 'text'" in batch(
        "in.csv", "a.csv", "--template", "{text}", exit_code=78
    )
    (tmp_path / "in.csv").write_text("Feedback\n\nid;feedback;Notes;notes\n1;good\n2;bad\n")
    assert "header is on line 3" in batch("in.csv", "b.csv", "--template", "{feedback}")
    (tmp_path / "in.csv").write_text("text\nhello, you\ntext\n")
    batch("in.csv", "c.csv", "--template", "{text}")
    assert prompts(scripted_worker) == ["bad", "good", "hello, you", "text"]


def test_ids_and_merged_cells_are_read_as_excel_shows_them(batch, scripted_worker):
    shown = {
        r"00000\-0000": "00001-2345",
        "000-00-0000": "000-01-2345",
        "000000;@": "012345",
        '"INV-"0000': "INV-12345",
        "#,##0.00": "12345",
    }
    book = openpyxl.Workbook()
    book.active.append(["id", "team"])
    for line, number_format in enumerate(shown, 2):
        book.active.cell(line, 1, 12345).number_format = number_format
    book.active["B2"] = "Billing"
    book.active.merge_cells("B2:B5")
    book.save("in.xlsx")
    batch("in.xlsx", "out.csv", "--template", "{id} {team}")
    teams = ["Billing"] * 4 + [""]
    assert [tuple(row[:2]) for row in csv_rows("out.csv")[1:]] == [
        *zip(shown.values(), teams, strict=True)
    ]


def test_parquets_numbers_and_nested_times_are_read_as_they_were_meant(batch, scripted_worker):
    columns = {
        "price": pa.array([19.99], pa.float32()),
        "missing": [float("nan")],
        "zero": [Decimal("0.00000000")],
        "times": pa.array([[1]], pa.list_(pa.timestamp("ns"))),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    scripted_worker.reply('{"scores": [0.1, 123456789.5]}')
    flags = ["--template", "{price}/{missing}/{zero}", "--json-schema", "{}"]
    batch("in.parquet", "out.parquet", *flags)
    assert prompts(scripted_worker) == ["19.99//0.00000000"]
    assert pq.read_table("out.parquet")["scores"].to_pylist() == [[0.1, 123456789.5]]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_a_higher_limit_runs_only_the_rows_that_were_cut_off(
    batch, scripted_worker, tmp_path, output
):
    (tmp_path / "in.csv").write_text("prompt\nshort\nlong\n")
    scripted_worker.reply("{}", when="short")
    scripted_worker.default_reply = '{"topic": "a long one"}'
    assert "1 cut off" in batch("in.csv", output, "--json-schema", SCHEMA, "--max-tokens", "5")
    assert "cut off" not in batch("in.csv", output, "--json-schema", SCHEMA, "--max-tokens", "50")
    assert prompts(scripted_worker) == ["long", "long", "short"]
    assert (tmp_path / output).read_text().count("\n") == (3 if output == "out.csv" else 2)
