"""The checker that judges the chaos run must itself see every kind of fault."""

import pytest

from tests.support.checker import Journal, faults

START = {"type": "start"}
A, B = ({"type": "chunk", "text": text, "token_ids": [ord(text)]} for text in "ab")
DONE = {"type": "done", "finish_reason": "length", "generation_tokens": 2}
CANCELLED = {**DONE, "finish_reason": "cancelled", "generation_tokens": 1}
SUCCESS = {"status": "SUCCESS", "result": {"text": "ab", "token_ids": [97, 98]}}
REVOKED = {"status": "REVOKED", "result": None}


def judge(events, state):
    whole = [{"v": 1, "job_id": "j", "seq": at, **event} for at, event in enumerate(events, 1)]
    return faults(Journal("j", [(f"{e['seq']}-0", e) for e in whole], state), [97, 98])


def test_sound_journals_pass():
    assert judge([START, A, {"type": "resume"}, B, DONE], SUCCESS) == []
    assert judge([START, A, CANCELLED], REVOKED) == []


@pytest.mark.parametrize(
    ("events", "state", "fault"),
    [
        ([], None, "lost"),
        ([START, A], {"status": "STARTED"}, "lost"),
        ([START, A, B, DONE, DONE], SUCCESS, "one last event"),
        ([START, A, DONE, B], SUCCESS, "one last event"),
        ([START, A, START, B, DONE], SUCCESS, "one start"),
        ([A, B, DONE], SUCCESS, "one start"),
        ([START, A, {**B, "seq": 4}, {**DONE, "seq": 5}], SUCCESS, "out of place"),
        ([START, A, {**B, "job_id": "other"}, DONE], SUCCESS, "out of place"),
        ([START, A, A, B, DONE], SUCCESS, "repeated"),
        ([START, A, {**DONE, "generation_tokens": 1}], SUCCESS, "missing"),
        ([START, B, CANCELLED], REVOKED, "changed"),
        ([START, A, B, CANCELLED], REVOKED, "generation_tokens"),
        ([START, A, CANCELLED], SUCCESS, "not REVOKED"),
        ([START, A, B, DONE], None, "PENDING"),
        ([{"type": "error", "code": "engine_error"}], REVOKED, "not FAILURE"),
        ([START, A, {**B, "text": "c"}, DONE], SUCCESS, "result disagrees"),
    ],
)
def test_broken_journals_do_not(events, state, fault):
    assert any(fault in found for found in judge(events, state))
