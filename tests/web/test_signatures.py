"""Chains, groups, chords and callbacks, between a real worker and a user's own."""

import json
import runpy
import sys

import pytest
from celery import chord, group

import lmworker
from lmworker.signatures import Signatures
from tests.support.fleet import ROOT
from tests.support.scripted import text_for
from tests.support.waiting import until

HI = [{"role": "user", "content": "Hi"}]


def test_workflows_cross_between_the_two_apps(fleet, client, redis, monkeypatch):
    monkeypatch.setenv("LMWORKER_REDIS_URL", fleet.url)
    fleet._open.append(app := runpy.run_path(str(ROOT / "tests/web/own_app.py"))["app"])
    fleet.start(
        [
            sys.executable,
            "-m",
            "celery",
            "-A",
            "tests.web.own_app",
            "worker",
            "-P",
            "solo",
            "-Q",
            "own,notes",
        ]
    )
    fleet.worker()
    shout, join, ask, note = (app.tasks[name] for name in ("shout", "join", "ask", "note"))
    before, lm = dict(app.conf), Signatures(app)

    work = lm.render(messages=HI) | lm.generate(seed=1, max_tokens=5, job_id="mine") | shout.s()
    sent = lm.route(work).delay()
    assert "".join(client.job("mine", wait=30).stream()) == text_for(1, 5)
    assert sent.get(timeout=60) == text_for(1, 5).upper()
    assert lm.route(ask.s("round") | lm.generate() | shout.s()).delay().get(timeout=30) == "ROUND"

    def each():
        return (lm.generate(prompt=f"say:{n}", priority=3 * n) for n in range(3))

    assert [answer["text"] for answer in group(each()).delay().get(timeout=30)] == ["0", "1", "2"]
    for work in (chord(each(), join.s()), group(each()) | join.s()):
        assert lm.route(work).delay().get(timeout=30) == ["0", "1", "2"]
    mixed = chord([lm.generate(prompt="say:0"), app.tasks["answer"].s("1")], join.s())
    assert lm.route(mixed).delay().get(timeout=30) == ["0", "1"]

    good, bad = lm.generate(prompt="say:well"), lm.generate(prompt="!fail", job_id="bad")
    good.link(note.s("good")), bad.link_error(note.s("bad"))
    lm.route(good).delay(), lm.route(bad).delay()
    until(lambda: redis.mget("good", "bad") == ["well", "bad"])
    with pytest.raises(Exception, match="engine_error"):
        lm.route(chord([*each(), lm.generate(prompt="!fail")], join.s())).delay().get(timeout=30)
    assert dict(app.conf) == before


def test_a_routed_chord_numbers_its_tasks_though_they_came_from_a_generator(fleet, redis):
    lm = Signatures(app := fleet.celery())
    header = (lm.generate(prompt=text) for text in "abc")
    lm.route(chord(header, app.signature("join"), app=app)).delay()
    sent = [json.loads(text) for text in redis.lrange("lmworker", 0, -1)]
    assert [message["headers"]["group_index"] for message in sent] == [2, 1, 0]


def test_a_wrong_field_is_refused_before_anything_is_sent(fleet):
    lm = Signatures(app := fleet.celery(), queue="other")
    assert [lm.generate().options["queue"], lm.tokenize(text="a").options["queue"]] == [
        "other",
        "other.text",
    ]
    with pytest.raises(lmworker.InvalidRequest, match="did you mean 'max_tokens'"):
        lm.generate(max_token=1)
    app.conf.broker_transport_options = {"global_keyprefix": "a"}
    with pytest.raises(lmworker.ConfigError, match="global_keyprefix"):
        Signatures(app)


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
def test_an_errback_that_could_never_be_called_is_refused(fleet):
    lm = Signatures(app := fleet.celery())

    @app.task(name="three", shared=False)
    def three(request, error, traceback): ...

    @app.task(shared=False)
    def one(failed, error=None, traceback=None): ...

    for work in (lm.generate(), lm.generate() | one.s(), chord([lm.generate()], one.s())):
        lm.route(work.on_error(one.s()))
        with pytest.raises(lmworker.InvalidRequest, match="three will get only the failed task's"):
            lm.route(work.on_error(three.s()))
    assert lm.route(one.s().on_error(three.s())).options["queue"] == "celery"
