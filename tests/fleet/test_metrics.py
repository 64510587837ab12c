"""The exporter, and the dashboard and alerts that are written against it."""

import json
import re
import subprocess

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import lmworker
from lmworker.settings import GatewaySettings
from tests.support.fleet import ROOT, await_tokens
from tests.support.servers import need
from tests.support.waiting import free_port, is_listening, until

CONFIG = ROOT / "config"
RULES = yaml.safe_load((CONFIG / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((CONFIG / "grafana.json").read_text())["panels"]
QUERIES = [each["expr"] for each in (*RULES, *(t for p in PANELS for t in p["targets"]))]


def scrape(exporter):
    return list(text_string_to_metric_families(httpx.get(f"{exporter.url}/metrics").text))


def total(exporter, name, **labels):
    samples = (sample for family in scrape(exporter) for sample in family.samples)
    return sum(
        s.value
        for s in samples
        if s.name == f"lmworker:{name}" and labels.items() <= s.labels.items()
    )


def test_each_tenant_has_its_figures(fleet, client):
    exporter = fleet.serve("metrics")
    fleet.worker()
    client.generate(prompt="abc", max_tokens=5, tenant="acme").result(timeout=30)
    client.set_limits("acme", max_running=0)
    client.generate(prompt="x", tenant="acme")
    names = ["jobs_total", "prompt_tokens_total", "generation_tokens_total", "requests_waiting"]
    assert [total(exporter, f"tenant_{name}", tenant="acme") for name in names] == [1, 3, 5, 1]
    assert total(exporter, "num_requests_waiting") == 1
    assert total(exporter, "oldest_wait_seconds") > 0


def test_the_figures_are_those_of_the_jobs(fleet, client, server):
    exporter = fleet.serve("metrics")
    client.generate(prompt="x").cancel()
    with pytest.raises(lmworker.Expired):
        client.generate(prompt="x", expires=0.01).result(timeout=30)
    job = client.generate(prompt="abc", max_tokens=50_000)
    assert (total(exporter, "num_requests_waiting"), total(exporter, "workers")) == (1, 0)
    first = fleet.worker()
    await_tokens(job, 5)
    until(lambda: total(exporter, "num_requests_running") == 1)
    first.kill()
    fleet.worker(name='a "name"@test')
    next(event for event in job.events(timeout=30) if event.type == "resume")
    job.cancel()
    job.result(timeout=30)
    until(lambda: total(exporter, "num_requests_running") == 0 < total(exporter, "takeovers_total"))
    before = total(exporter, "generation_tokens_total")
    for prompt in ("say:12345", "say:12"):
        client.generate(prompt=prompt).result(timeout=30)
    with pytest.raises(lmworker.EngineError):
        client.generate(prompt="!fail").result(timeout=30)

    until(lambda: total(exporter, "generation_tokens_total") == before + 6 + 3 + 2)
    expected = {"prompt_tokens_total": 9 + 6 + 5, "takeovers_total": 1, "capacity": 8}
    expected |= {"time_to_first_token_seconds_count": 3, "request_queue_time_seconds_count": 3}
    expected |= {"e2e_request_latency_seconds_count": 2}
    assert {name: total(exporter, name, worker='a "name"@test') for name in expected} == expected
    assert total(exporter, "inter_token_latency_seconds_sum") > 0
    done = [
        total(exporter, "request_success_total", finished_reason=r) for r in ("stop", "cancelled")
    ]
    failed = [total(exporter, "request_failure_total", code=c) for c in ("expired", "engine_error")]
    assert (done, failed, total(exporter, "redis_up")) == ([2, 2], [1, 1], 1)
    server.kill()
    assert [(f.name, f.samples[0].value) for f in scrape(exporter)] == [("lmworker:redis_up", 0)]


def test_workers_of_other_releases_hide_neither_themselves_nor_the_rest(fleet, redis):
    # Imported here, as this file also runs beside the oldest libraries, which lack FastAPI.
    from fastapi.testclient import TestClient

    from lmworker.gateway.server import create_app

    def report(name, **fields):
        loaded = {"queue": "lmworker", "model": "m", "fingerprint": "f", "device": "cpu"}
        return json.dumps({"name": name, "state": "ready", "uptime_seconds": 1, **loaded, **fields})

    latency, waits = "e2e_request_latency_seconds", "request_queue_time_seconds"
    other_bounds = {"bounds": [0.3, 7], "counts": [1, 2, 4], "total": 50, "unit": "s"}
    reports = [
        report("older", capacity=2, counters={"prompt_tokens": 5}),
        report("oldest", capacity=3),
        report(
            "newer",
            state="napping",
            mood={"calm": True},
            counters={"prompt_tokens": 6, "novel": 1, "takeovers": {"from": "older"}},
            histograms={latency: other_bounds, "novel": other_bounds, waits: {"sketch": "AAEC"}},
        ),
        report("ragged", histograms={latency: {**other_bounds, "counts": [1]}}),
        report("reshaped", model={"name": "m"}),
        b"\x93\xff not JSON",
    ]
    for index, body in enumerate(reports):
        redis.zadd("lmworker:fleet:due", {index: (redis.time()[0] + 600) * 1000})
        text = body if isinstance(body, bytes) else body.encode()
        redis.hset("lmworker:fleet:workers", index, b"1 " + text)

    samples = [sample for family in scrape(fleet.serve("metrics")) for sample in family.samples]

    def by(label, name):
        named = [sample for sample in samples if sample.name == f"lmworker:{name}"]
        return {sample.labels[label]: sample.value for sample in named if sample.value}

    assert by("state", "workers") == {"ready": 3, "napping": 1}
    assert by("worker", "capacity") == {"older": 2, "oldest": 3}
    assert by("worker", "prompt_tokens_total") == {"older": 5, "newer": 6}
    assert by("le", f"{latency}_bucket") == {"0.3": 1, "7.0": 3, "+Inf": 7}
    assert by("worker", f"{latency}_sum") == {"newer": 50}
    assert by("worker", "takeovers_total") == by("worker", f"{waits}_count") == {}

    status = fleet.command("status")
    assert status.returncode == 0, status.stderr
    assert re.search(r"newer +lmworker +napping", status.stdout)
    assert "2 of the workers' reports cannot be read" in status.stdout
    with TestClient(create_app(GatewaySettings(redis_url=fleet.url))) as gateway:
        assert [model["id"] for model in gateway.get("/v1/models").json()["data"]] == ["m"]


def test_every_query_names_real_metrics_and_labels(fleet):
    fleet.worker()
    families = scrape(fleet.serve("metrics"))
    samples = [sample for family in families for sample in family.samples]
    names = {sample.name for sample in samples} | {f.name for f in families if f.type == "gauge"}
    labels = {label for sample in samples for label in sample.labels}
    pairs = {pair for sample in samples for pair in sample.labels.items()}
    for query in QUERIES:
        assert set() < set(re.findall(r"lmworker:\w+", query)) <= names, query
        assert (
            set(re.findall(r"\w+", " ".join(re.findall(r"(?:by|on) \((.*?)\)", query)))) <= labels
        )
        for label, values in re.findall(r'(\w+)=~?"([\w|]+)"', query):
            assert {(label, value) for value in values.split("|")} <= pairs, query
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert {
        f.name.removeprefix("lmworker:") + "_total" * (f.type == "counter") for f in families
    } <= documented


def test_a_real_prometheus_runs_every_query_and_raises_an_alert(fleet, tmp_path):
    fleet.worker()
    fleet.client(queue="forsaken").generate(prompt="x")
    config = yaml.safe_load((CONFIG / "prometheus.yml").read_text())
    config["global"] = dict.fromkeys(("scrape_interval", "evaluation_interval"), "1s")
    config["rule_files"] = [str(CONFIG / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [fleet.serve("metrics").url[7:]]}]
    (tmp_path / "own.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    flags = ["--config.file=own.yml", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen([need("prometheus"), *flags], cwd=tmp_path) as server:
        try:
            api = f"http://127.0.0.1:{port}/api/v1"
            until(lambda: is_listening(port) and httpx.get(f"{api}/alerts").is_success, 60)

            def alerts():
                found = httpx.get(f"{api}/alerts").json()["data"]["alerts"]
                return [
                    (each["labels"]["alertname"], each["labels"].get("queue")) for each in found
                ]

            until(lambda: alerts() == [("LmworkerNoWorker", "forsaken")], 60)
            for query in QUERIES:
                filled = query.replace("$queue", ".*").replace("$__rate_interval", "1m")
                httpx.get(f"{api}/query", params={"query": filled}).raise_for_status()
            [trigger] = yaml.safe_load((CONFIG / "keda.yml").read_text())["spec"]["triggers"]
            for queue, replicas in (("forsaken", "1"), ("lmworker", "0")):
                query = trigger["metadata"]["query"].replace("chat-1", queue)
                [found] = httpx.get(f"{api}/query", params={"query": query}).json()["data"][
                    "result"
                ]
                assert found["value"][1] == replicas
        finally:
            server.kill()
