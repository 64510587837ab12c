from tests.long import chaos


def test_a_short_chaos_run_loses_nothing(tmp_path):
    report = chaos.run(tmp_path, jobs=250, seed=1)
    assert report["faults"] == []
    assert set(report["dealt"]) == {"kill", "freeze", "sigterm", "restart_redis"}
    assert report["takeovers"]
