"""The benchmark's figures: a file that each contender adds to as it goes, and their table."""

import json
import statistics
from typing import NamedTuple

from benchmarks.report import spread, table

PROMPT_TOKENS = 128
LIMIT = "bandwidth limit"
LMWORKER = "lmworker"
VLLM = "vLLM"
GENERATE_BATCH = ("generate_batch", "generate_batch with graphs")
_TARGETS = {(LIMIT, 1): 0.7, (GENERATE_BATCH[0], 64): 1.5}
"""On an H100, as lmworker's ratio to a contender at a number of jobs."""


class Figure(NamedTuple):
    """One round of one contender."""

    contender: str
    jobs: int
    tokens_per_s: float
    note: str = ""
    """How the contender was set up."""
    first_token_ms: float | None = None
    first_tokens: dict[str, list[int]] | None = None
    """By a name for its prompt, each answer's token from the prompt's pass and one decoded."""


def add(path, figure):
    print(f"{figure.contender}, {figure.jobs} jobs: {figure.tokens_per_s:,.1f} tokens/s")
    with path.open("a") as file:
        print(json.dumps(figure._asdict()), file=file)


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [Figure(**json.loads(line)) for line in lines]


def can_judge(figures, job_counts):
    """Whether both sides of each target were measured, of those at these numbers of jobs."""
    return all(
        _speeds(figures, LMWORKER, jobs) and _speeds(figures, other, jobs)
        for other, jobs in _TARGETS
        if jobs in job_counts
    )


def answers_agree(figures):
    """Contenders that run one model choose the same greedy first tokens, near-ties aside."""
    by_contender = {}
    for figure in figures:
        if figure.first_tokens:
            by_contender.setdefault(figure.contender, {}).update(figure.first_tokens)
    ours = by_contender.pop(LMWORKER, {})
    shares = []
    for theirs in by_contender.values():
        if prompts := ours.keys() & theirs.keys():
            shares.append(statistics.mean(ours[name] == theirs[name] for name in prompts))
    return bool(shares) and min(shares) >= 0.5


def markdown(figures, options):
    """Medians, with the least and the most of the rounds."""
    others = [LIMIT, GENERATE_BATCH[0]]
    if any(figure.contender == VLLM for figure in figures):
        others.append(VLLM)
    head = ["jobs", LMWORKER, "its first token, ms"]
    for other in others:
        head += [other, "lmworker's ratio to it"]
    rows = [_row(figures, jobs, others) for jobs in sorted(set(options.jobs))]
    caption = (
        f"Output tokens/s of {options.shape} in bfloat16, with random weights: "
        f"{PROMPT_TOKENS} tokens in and {options.tokens} out, greedy."
    )
    if options.rehearse:
        caption += " This is a rehearsal under Triton's interpreter, and says nothing of speed."
    notes = dict.fromkeys(f"- {figure.contender}: {figure.note}" for figure in figures)
    return "\n\n".join([caption, table(head, rows), "\n".join(notes)])


def _row(figures, jobs, others):
    ours = _speeds(figures, LMWORKER, jobs)
    waits = [figure.first_token_ms for figure in _rounds(figures, LMWORKER, jobs)]
    cells = [jobs, _cell(ours), _cell(waits)]
    for other in others:
        theirs = _speeds(figures, other, jobs)
        cells += [_cell(theirs), _ratio(ours, theirs, _TARGETS.get((other, jobs)))]
    return cells


def _cell(values):
    return spread(values) if values else "none"


def _ratio(ours, theirs, target):
    if not ours or not theirs:
        return "none"
    ratio = statistics.median(ours) / statistics.median(theirs)
    if target is None:
        return f"{ratio:.2f}"
    return f"{ratio:.2f} ({'meets' if ratio >= target else 'misses'} {target})"


def _speeds(figures, contender, jobs):
    """Of generate_batch's two set-ups, the faster counts."""
    names = GENERATE_BATCH if contender in GENERATE_BATCH else [contender]
    set_ups = [[each.tokens_per_s for each in _rounds(figures, name, jobs)] for name in names]
    return max(filter(None, set_ups), key=statistics.median, default=[])


def _rounds(figures, contender, jobs):
    return [each for each in figures if each.contender == contender and each.jobs == jobs]
