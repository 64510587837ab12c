"""What a rehearsal that passes cannot show: late and failed steps, and the report's verdicts."""

import os
from argparse import Namespace

import psutil
import pytest

from benchmarks.gpu import carry, figures
from benchmarks.gpu.figures import Figure
from benchmarks.gpu.run import Run
from tests.support.waiting import has_ended, until

pytestmark = pytest.mark.without_gpu

HANGS = """
import os, subprocess, time
child = subprocess.Popen(["/bin/sleep", "60"])
with open(os.environ["GPU_LOGS"] + "/worker.log", "w") as log:
    log.write(f"the child is {child.pid}")
time.sleep(60)
"""
PROGRAMS = {"hangs": HANGS, "fails": "import no_such_wheel", "passes": "print('all is well')"}


@pytest.fixture
def report(tmp_path):
    return tmp_path / "reports" / "report.md"


@pytest.fixture
def start(tmp_path, report):
    for name, source in PROGRAMS.items():
        (tmp_path / f"{name}.py").write_text(source)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    return lambda seconds: Run("target", report, seconds, environment)


def test_a_late_or_failed_step_is_reported_with_its_logs_and_hides_no_other(start, report):
    with start(45) as run:
        run.step("first", "hangs", share=0.1)
        run.step("second", "fails")
        run.step("third", "passes")
    text = report.read_text()
    assert text.startswith("# target: FAILED")
    for row in ("| first | OUT OF TIME |", "| second | FAILED |", "| third | passed |"):
        assert row in text
    assert "No module named 'no_such_wheel'" in text
    assert "all is well" in text
    pid = int(text.partition("the child is ")[2].split()[0])
    until(lambda: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)))


@pytest.mark.parametrize("may_be_late", [False, True])
def test_a_step_does_not_start_once_the_budget_is_spent(start, report, may_be_late):
    with start(1) as run:
        assert not run.step("only", "passes", may_be_late=may_be_late)
    assert "all is well" not in report.read_text()
    assert run.has_passed == may_be_late


def test_an_interrupted_run_has_not_passed(start, report):
    with pytest.raises(KeyboardInterrupt), start(45) as run:  # noqa: PT012
        run.step("only", "passes")
        raise KeyboardInterrupt
    assert not run.has_passed
    assert report.read_text().startswith("# target: unfinished")


def test_the_table_holds_lmworker_to_the_limit_and_to_the_faster_generate_batch():
    found = [
        Figure("bandwidth limit", 1, 200),
        Figure("lmworker", 1, 150, first_token_ms=20),
        Figure("lmworker", 64, 7000, first_token_ms=90),
        Figure("generate_batch", 64, 2000),
        Figure("generate_batch with graphs", 64, 5000),
    ]
    options = Namespace(jobs=[64, 1], shape="tiny", tokens=8, rehearse=False)
    text = figures.markdown(found, options)
    assert "| 1 | 150 | 20 | 200 | 0.75 (meets 0.7) | none | none |" in text
    assert "| 64 | 7,000 | 90 | none | none | 5,000 | 1.40 (misses 1.5) |" in text
    assert figures.can_judge(found, [64, 1])
    assert not figures.can_judge(found[:3], [64, 1])


def test_a_peer_that_runs_another_model_is_found_out():
    ours = Figure("lmworker", 3, 1, first_tokens={"a": 1, "b": 2, "c": 3})
    near_tie = Figure("generate_batch", 3, 1, first_tokens={"a": 1, "b": 2, "c": 9})
    other_model = Figure("vLLM", 3, 1, first_tokens={"a": 1, "b": 8, "c": 9})
    assert figures.answers_agree([ours, near_tie])
    assert not figures.answers_agree([ours, near_tie, other_model])
    assert not figures.answers_agree([ours])


def test_the_working_tree_counts_towards_the_upload_limit(tmp_path):
    for name in ("wheel", "source"):
        (tmp_path / name).write_bytes(bytes(2**20))
    files = {"carried": [tmp_path / "wheel"], "tree": [tmp_path / "source"]}
    carry.check_size(**files, most_mib=2)
    with pytest.raises(SystemExit, match=r"more than the limit of 1\.5"):
        carry.check_size(**files, most_mib=1.5)
