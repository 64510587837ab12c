"""Runs a target's steps within a time budget, and keeps its report up to date."""

import enum
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.report import table

ROOT = Path(__file__).parents[2]
LOGS_VARIABLE = "GPU_LOGS"
"""Names the folder whose `*.log` files go into the report. A step keeps its workers' logs there."""
_WIND_DOWN_SECONDS = 15
_MOST_LOG_CHARACTERS = 400_000


class Outcome(enum.StrEnum):
    RUNNING = "unfinished"
    PASSED = "passed"
    FAILED = "FAILED"
    LATE = "OUT OF TIME"


@dataclass
class Step:
    name: str
    may_be_late: bool = False
    outcome: Outcome = Outcome.RUNNING
    seconds: float = 0

    @property
    def is_acceptable(self):
        if self.outcome is Outcome.LATE:
            return self.may_be_late
        return self.outcome is Outcome.PASSED


class Run:
    """The report is rewritten every second, so even a run that is killed leaves one."""

    def __init__(self, title, report, seconds, environment):
        self._title = title
        self._report = report
        self._budget = seconds
        self._began = time.monotonic()
        self._steps = []
        self._has_ended = False
        self.folder = Path(tempfile.mkdtemp(prefix="lmworker-gpu-"))
        self._environment = {**environment, LOGS_VARIABLE: str(self.folder)}
        self.results = ""
        """Markdown for the top of the report."""

    def __enter__(self):
        self._report.parent.mkdir(parents=True, exist_ok=True)
        self._write_report()
        return self

    def __exit__(self, error_type, *_):
        self._has_ended = error_type is None
        self._write_report()
        shutil.rmtree(self.folder)

    @property
    def has_passed(self):
        return self._has_ended and all(step.is_acceptable for step in self._steps)

    def step(self, name, *arguments, share=1.0, may_be_late=False):
        """Run `python -m ARGUMENTS` for at most a share of the time left. True if it passed."""
        step = Step(name, may_be_late)
        self._steps.append(step)
        began = time.monotonic()
        seconds_left = self._began + self._budget - began
        seconds = share * (seconds_left - _WIND_DOWN_SECONDS)
        if seconds <= 0:
            step.outcome = Outcome.LATE
            return False
        print(f"--- {name}, for at most {seconds:.0f} s", flush=True)
        log = self.folder / f"{len(self._steps):02} {name}.log"
        try:
            step.outcome = self._execute(arguments, log, began + seconds)
        finally:
            step.seconds = time.monotonic() - began
        return step.outcome is Outcome.PASSED

    def check(self, name, holds):
        """Note a condition that the target needs, as if it were a step."""
        self._steps.append(Step(name, outcome=Outcome.PASSED if holds else Outcome.FAILED))

    def summary(self):
        """The report without its logs."""
        verdict = Outcome.PASSED if self.has_passed else Outcome.FAILED
        if not self._has_ended:
            verdict = Outcome.RUNNING
        seconds = time.monotonic() - self._began
        heading = f"# {self._title}: {verdict}, in {seconds:.0f} s of {self._budget}"
        rows = [[step.name, step.outcome, f"{step.seconds:.0f}"] for step in self._steps]
        parts = [heading, table(["step", "outcome", "seconds"], rows), self.results]
        return "\n\n".join(filter(None, parts))

    def _execute(self, arguments, log, deadline):
        with log.open("wb") as output, log.open(errors="replace") as written:
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                while process.poll() is None:
                    if time.monotonic() > deadline:
                        return Outcome.LATE
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(1)
                    print(written.read(), end="", flush=True)
                    self._write_report()
            finally:
                _stop(process)
                print(written.read(), end="", flush=True)
        return Outcome.PASSED if process.returncode == 0 else Outcome.FAILED

    def _write_report(self):
        parts = [self.summary()]
        for log in sorted(self.folder.glob("*.log")):
            text = _shortened(log.read_text(errors="replace").rstrip())
            if text:
                parts.append(f"## {log.stem}\n\n````\n{text}\n````")
        # Renamed into place, so that a kill cannot leave half a report.
        draft = self._report.with_suffix(".part")
        draft.write_text("\n\n".join(parts) + "\n")
        draft.replace(self._report)


def _stop(process):
    """End a step and what it started. On SIGINT, pytest prints the failures that it has so far."""
    try:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_WIND_DOWN_SECONDS - 3)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the GPU's driver may outlast even SIGKILL.
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)


def _shortened(text):
    if len(text) <= _MOST_LOG_CHARACTERS:
        return text
    half = _MOST_LOG_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
