"""The Compose files as Compose reads them, and each service's command outside a container."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import tomllib

import httpx
import pytest

from benchmarks import peers
from lmworker.settings import FlowerSettings, GatewaySettings, MetricsSettings, Settings, UpSettings
from lmworker.settings.client import all_names
from tests.support.fleet import ROOT, WorkerProcess
from tests.support.models import SMOL
from tests.support.servers import need
from tests.support.waiting import free_port, until

FILLED = {"REDIS_PASSWORD": "a1b2", "FLOWER_LOGIN": "op:pass", "LMWORKER_API_KEYS": "key"}
FILLED |= {"LMWORKER_MODEL": SMOL, "LMWORKER_DTYPE": "float32"}  # auto depends on the processor
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def compose(*files, **variables):
    flags = [word for name in ("docker-compose.yml", *files) for word in ("-f", name)]
    command = [need("docker-compose"), *flags, "--env-file", ".env.example", "--profile", "*"]
    command += ["config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def services(*files):
    return json.loads(compose(*files, **FILLED).stdout)["services"]


def test_the_defaults_are_safe():
    refused = compose()
    assert (
        refused.returncode != 0,
        "set REDIS_PASSWORD" in refused.stderr or "set FLOWER" in refused.stderr,
    ) == (True, True)
    found = services()
    assert "ports" not in found["redis"]
    assert {port["host_ip"] for each in found.values() for port in each.get("ports", ())} == {
        "127.0.0.1"
    }
    assert {name for name, each in found.items() if "profiles" not in each} == {
        "redis",
        "worker",
        "flower",
    }
    worker = found["worker"]
    assert not worker.keys() & {"ports", "container_name", "hostname"}  # or it could not scale
    assert int(worker["stop_grace_period"].removesuffix("s")) >= Settings().grace + 15
    variables = {name for each in found.values() for name in each["environment"]}
    named = {name.removeprefix("LMWORKER_").lower() for name in variables if "LMWORKER" in name}
    assert named <= {"config", *all_names()}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for installed in re.findall(r"/src\[(.*)\]", DOCKERFILE):
        assert set(installed.split(",")) <= set(extras)


def environments(folder, variables, *files):
    """What each service gets from a .env that has these variables."""
    for file in ROOT.glob("docker-compose*.yml"):
        shutil.copy(file, folder)
    lines = [f"{name}={value}\n" for name, value in {**FILLED, **variables}.items()]
    (folder / ".env").write_text("".join(lines))
    flags = [word for name in ("docker-compose.yml", *files) for word in ("-f", name)]
    command = [need("docker-compose"), *flags, "--profile", "*", "config", "--format", "json"]
    found = json.loads(subprocess.check_output(command, cwd=folder, env={}))["services"]
    return {name: service["environment"] for name, service in found.items()}


@pytest.mark.parametrize(
    ("service", "kind"),
    [
        ("worker", Settings),
        ("flower", FlowerSettings),
        ("metrics", MetricsSettings),
        ("gateway", GatewaySettings),
    ],
)
def test_any_setting_in_the_env_file_reaches_the_services_that_read_it(tmp_path, service, kind):
    variables = {f"LMWORKER_{name.upper()}": name for name in ("config", *all_names())}
    arrived = set(environments(tmp_path, variables)[service].values())
    fixed = {"redis_url", "health_file", "flower_login", f"{service}_host", f"{service}_port"}
    assert {"config", *kind.model_fields} - fixed <= arrived


@pytest.mark.parametrize("files", [(), ("docker-compose.gpu.yml",), ("docker-compose.vllm.yml",)])
def test_a_secret_reaches_only_the_services_that_need_it(tmp_path, files):
    readers = {
        "HF_TOKEN": {"worker"},
        "AWS_SECRET_ACCESS_KEY": {"worker"},
        "LMWORKER_ENGINE_API_KEY": {"worker"},
        "LMWORKER_ENGINE_URL": {"worker"},
        "LMWORKER_ENGINE_ARGS": {"worker"},
        "LMWORKER_WEBHOOK_SECRET": {"worker"},
        "LMWORKER_MODELS": {"worker"},
        "LMWORKER_API_KEYS": {"gateway"},
        "FLOWER_LOGIN": {"flower"},
        "LMWORKER_FLOWER_LOGIN": set(),  # FLOWER_LOGIN takes its place
        "REDIS_PASSWORD": {"redis"},  # the others have it within the URL
    }
    hidden = {name for name, field in UpSettings.model_fields.items() if not field.repr}
    assert {f"LMWORKER_{name.upper()}" for name in hidden - {"redis_url"}} <= readers.keys()
    found = environments(tmp_path, {name: f"the-{name}" for name in readers}, *files)
    for secret, expected in readers.items():
        assert {name for name in found if f"the-{secret}" in found[name].values()} == expected


def test_the_vllm_worker_is_a_gpu_worker_on_another_image():
    gpu = services("docker-compose.gpu.yml")["worker"]
    vllm = services("docker-compose.vllm.yml")["worker"]
    assert {key for key in vllm if vllm[key] != gpu.get(key)} == {"build", "image", "shm_size"}
    assert int(vllm["shm_size"]) >= 2**30
    stages = {}
    for stage in DOCKERFILE.split("\nFROM ")[1:]:
        stages[stage.partition("\n")[0].split()[-1]] = stage
    assert list(stages) == [vllm["build"]["target"], "lmworker"]  # the last one is the default
    assert "target" not in gpu["build"]
    assert f"ARG VLLM_IMAGE={vllm['build']['args']['VLLM_IMAGE']}\n" in DOCKERFILE
    assert vllm["build"]["args"]["VLLM_IMAGE"].endswith(f":v{peers.VLLM_VERSION}")
    assert "\nENTRYPOINT []\n" in stages["vllm"]
    assert set(re.findall(r"(\S*pip) install", stages["vllm"])) == {"/opt/lmworker/bin/pip"}
    for stage in stages.values():
        assert "--uid 1000" in stage  # they share volumes
        assert re.findall(r"^USER (\w+)", stage, re.M)[-1] == "lmworker"
        assert all(volume["target"] in stage for volume in vllm["volumes"])


def test_gpu_replicas_see_every_gpu_and_share_a_folder_of_claims():
    worker = services("docker-compose.gpu.yml")["worker"]
    [devices] = worker["deploy"]["resources"]["reservations"]["devices"]
    assert devices == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
    mounts = [volume["target"] for volume in worker["volumes"]]
    assert worker["environment"]["LMWORKER_CLAIMS_DIR"] in mounts
    assert all(mount in DOCKERFILE for mount in mounts)  # or root would own the volume
    assert set(worker["build"]["args"]) <= set(re.findall(r"^ARG (\w+)", DOCKERFILE, re.M))


@pytest.fixture
def host(tmp_path):
    """Runs a service as it is written, but on loopback and on free ports."""
    ports = {port: str(free_port()) for port in ("6379", "5555", "9465", "8000")}
    changes = {"0.0.0.0": "127.0.0.1", "@redis:": "@127.0.0.1:", "/tmp/": f"{tmp_path}/", **ports}
    started = []

    def local(text):
        return re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], text)

    class Host:
        port, described = ports, services()

        def environment(self, name):
            own = {k: local(v) for k, v in self.described[name]["environment"].items() if v}
            path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
            return {**os.environ, "PATH": path, **own}

        def start(self, name, *more):
            command = [*map(local, self.described[name]["command"]), *more]
            started.append(WorkerProcess(command, self.environment(name), tmp_path / f"{name}.log"))
            return started[-1]

        def check(self, name):
            kind, *words = map(local, self.described[name]["healthcheck"]["test"])
            command = words if kind == "CMD" else ["sh", "-c", *words]
            return subprocess.run(
                command, env=self.environment(name), capture_output=True, text=True
            )

    yield Host()
    for process in started:
        process.kill()
        print(process.log[-2000:])


def test_each_services_command_passes_its_own_health_check(host, tmp_path):
    need("redis-server")
    running = {}
    for name in ("redis", "flower", "metrics", "gateway", "worker"):
        assert host.check(name).returncode == 1
        running[name] = host.start(name, *["--dir", str(tmp_path)] * (name == "redis"))
        if name == "worker":
            assert until(lambda: host.check(name).stdout.replace("down\n", "")) == "loading\n"  # noqa: B023
        until(lambda name=name: host.check(name).returncode == 0, 180, f"{name} to be healthy")
    asked = {"model": SMOL, "prompt": "One, two, three,", "max_tokens": 1, "temperature": 0}
    url, key = (
        f"http://127.0.0.1:{host.port['8000']}/v1/completions",
        {"Authorization": "Bearer key"},
    )
    assert httpx.post(url, json=asked).status_code == 401
    assert (
        httpx.post(url, json=asked, headers=key, timeout=60).json()["choices"][0]["text"] == " four"
    )
    for process in reversed(running.values()):
        process.process.terminate()
        assert process.exit_code() == 0
