from tests.long.chaos.run import run

FAULTS = ("kill_gateway", "freeze", "sigterm", "restart_redis")


def test_a_short_chaos_run_loses_nothing(tmp_path):
    report = run(tmp_path, jobs=150, seed=1, faults=FAULTS, longest=2)
    assert report["faults"] == []
    assert set(report["dealt"]) == set(FAULTS)
    assert all(report[name] for name in ("takeovers", "responses", "batches", "webhooks"))
