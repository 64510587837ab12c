"""Which models get a host's devices, on a clock that the tests move."""

import math
import random
from collections import Counter

import pytest

from lmworker import ConfigError
from lmworker.fleet.placement import Model, Placement, Replica
from lmworker.settings import UpSettings

LOAD = 4
TURN = 30


class Host:
    """A load takes LOAD seconds, and a stop takes one."""

    def __init__(self, shares, gpus=1, idle_timeout=None):
        self.models = [Model(gpus, idle_timeout) for _ in shares]
        for model, share in zip(self.models, shares, strict=True):
            model.replicas = [Replica(model, (f"gpu{n}",), share) for n in range(gpus)]
        self.placement = Placement(self.models, TURN)
        self.now = 0
        self.loads = 0
        self.longest_wait = 0

    def run(self, seconds, needed):
        replicas = [replica for model in self.models for replica in model.replicas]
        for model, count in zip(self.models, needed, strict=True):
            model.needed = count
        for _ in range(seconds):
            self.now += 1
            for replica in replicas:
                if replica.state == "stopping":
                    replica.state = "off"
                elif replica.ready_at == math.inf and self.now == replica.started_at + LOAD:
                    replica.ready_at = self.now
                    replica.model.load_seconds = LOAD
            self.placement.update(self.now)
            self.loads += sum(replica.started_at == self.now for replica in replicas)
            used = Counter()
            for replica in replicas:
                used[replica.devices] += replica.share * (replica.state != "off")
            assert max(used.values()) <= 1 + 1e-9
            waits = (self.now - model.waiting_since for model in self.models)
            self.longest_wait = max(self.longest_wait, *waits)
        return [len(model.running) for model in self.models]


def test_models_that_fit_together_all_stay_up():
    host = Host([0.7, 0.2, 0.1])
    assert (host.run(100, [0, 0, 0]), host.run(100, [3, 1, 0]), host.loads) == ([1] * 3, [1] * 3, 3)


def test_a_model_starts_for_work_and_stops_when_idle():
    host = Host([1], gpus=3, idle_timeout=10)
    steps = [(5, 0), (1, 1), (2, 9), (9, 1), (2, 1), (9, 0), (2, 0)]
    assert [host.run(seconds, [needed])[0] for seconds, needed in steps] == [0, 1, 3, 3, 1, 1, 0]


def test_busy_models_take_turns_and_an_idle_one_gives_way_at_once():
    host = Host([1, 1])
    host.run(20, [0, 0])
    assert host.run(3, [0, 1]) == [0, 1]
    host.run(700, [1, 1])
    assert 700 / (TURN + LOAD + 2) <= host.loads <= 2 + 700 / (TURN + LOAD)


def test_a_short_pause_is_no_reason_to_unload():
    host = Host([1, 1])
    host.run(6, [1, 0])
    for _ in range(5):
        assert host.run(2, [0, 1]) == host.run(2, [1, 1]) == [1, 0]


def test_only_those_in_the_way_are_stopped_and_a_second_replica_goes_first():
    host = Host([0.7, 0.1, 0.7])
    host.run(10, [1, 0, 0])
    assert host.run(TURN + 5, [1, 0, 1]) == [0, 1, 1]
    host = Host([1, 1], gpus=2)
    assert (host.run(20, [5, 0]), host.run(3, [5, 1])) == ([2, 0], [1, 1])


def test_a_model_that_needs_both_gpus_waits_for_the_turn_of_one_that_has_both():
    host = Host([1, 1], gpus=2)
    host.models[1].replicas = [Replica(host.models[1], ("gpu0", "gpu1"), 1)]
    assert host.run(8, [5, 0]) == host.run(TURN - 8, [5, 1]) == [2, 0]
    assert host.run(10, [5, 1]) == [0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_under_any_demand_none_starves_and_none_thrashes(seed):
    rng = random.Random(seed)
    shares = [rng.choice([0.1, 0.3, 0.5, 0.7, 1]) for _ in range(5)]
    host = Host(shares, rng.randint(1, 2), rng.choice([None, 20]))
    for _ in range(10):
        host.run(100, [rng.choice([0, 1, 1, 4]) for _ in shares])
    assert host.longest_wait <= len(shares) * (TURN + LOAD + 2)
    assert host.loads <= 2 * len(shares) * 1000 / TURN


def test_each_model_has_the_hosts_settings_as_defaults(tmp_path):
    (tmp_path / "up.toml").write_text(
        'adapter_dir = "a"\ngrace = 3\nidle_timeout = 60\n'
        '[[models]]\nmodel = "org/big"\nmax-jobs = 2\n'
        '[[models]]\nmodel = "small"\nmodel_name = "embed"\ngrace = 0\nadapter_dir = ""\n'
    )
    found = UpSettings.load({}, tmp_path / "up.toml").each_model()
    assert [(m.model_name, m.queue, m.grace, m.max_jobs, m.idle_timeout) for m in found] == [
        (None, "org-big", 3, 2, 60),
        ("embed", "embed", 0, None, 60),
    ]
    assert [bool(model.adapter_dir) for model in found] == [True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[models]\nmodel = "a"', "double brackets"),
        ('[[models]]\nmodel = "a"\ngateway = true', "gateway: .* above the first"),
        ('[[models]]\nmodel = "a"\nname = "chat"', "model_name"),
        ('[[models]]\nmodel = "a"\nmemory_shar = 1', "did you mean 'memory_share'"),
        ('[[models]]\nmodel = "a"\n[[models]]\nmodel = "a"', "model 2 .* an earlier model has a"),
        ('[[models]]\nmodel_name = "a"', "model: is missing"),
        ('model = "b"\n[[models]]\nmodel = "a"', "belongs in one"),
    ],
)
def test_a_wrong_list_of_models_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "up.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        UpSettings.load({}, tmp_path / "up.toml").each_model()
