import json

import click
import pytest

from lmworker import Client, ConfigError
from lmworker.cli.flags import settings_flags, take_settings
from lmworker.settings import Settings, UpSettings, check_environment
from lmworker.transport.address import Address
from tests.support.fleet import ROOT


@pytest.fixture
def load(tmp_path):
    def from_file(content, **flags):
        path = tmp_path / "worker.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Settings.load(flags, path)

    return from_file


@pytest.mark.parametrize(
    "path", sorted((ROOT / "config").glob("*.toml")), ids=lambda path: path.name
)
def test_each_example_loads(path):
    for model in UpSettings.load({}, path).each_model():
        assert {"model", "queue"} <= model.model_fields_set


def test_a_flag_outranks_a_variable_which_outranks_the_file(load, monkeypatch):
    monkeypatch.setenv("LMWORKER_QUEUE", "variable")
    monkeypatch.setenv("LMWORKER_MODEL", "variable")
    monkeypatch.setenv("LMWORKER_NAME", "")
    settings = load('queue="file"\nmodel="file"\nname="file"', queue="flag", model=None)
    assert (settings.queue, settings.model, settings.name) == ("flag", "variable", "file")


def test_a_file_as_windows_saves_it_reads_the_same(load):
    assert load('\ufeffmax-jobs = 3\r\ndtype = "BF16"\r\n') == load('max_jobs=3\ndtype="bfloat16"')
    assert load("max_jobs = 3\r\n".encode("utf-16")) == load("max_jobs = 3")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("max_job = 3", "did you mean 'max_jobs'"),
        ("[worker]\nmax_jobs = 3", "top level"),
        ("model = gpt2", "not valid TOML"),
        ("max_jobs = 0", "max_jobs: .*1"),
        ("max_jobs = true", "max_jobs: "),
        ("max_jobs = 1\nmax-jobs = 2", "set twice"),
        ('dtype = "int3"', "dtype: .*bfloat16.*int3"),
        ('device = "gpu"', "device: .*cuda:N"),
        ("lease = nan", "lease: "),
        ('name = "é"'.encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(load, content, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load(content)


def test_a_misspelt_variable_or_argument_is_not_ignored(monkeypatch):
    with pytest.raises(ConfigError, match="did you mean 'key_prefix'"):
        Client(keyprefix="x")
    for typed, meant in {"MAX_JOB": "MAX_JOBS", "MODLE": "MODEL", "DEVCIE": "DEVICE"}.items():
        monkeypatch.setenv(f"LMWORKER_{typed}", "3")
        with pytest.raises(ConfigError, match=f"mean LMWORKER_{meant}"):
            check_environment()
        monkeypatch.delenv(f"LMWORKER_{typed}")


def service_links(service, address):
    """The variables that Kubernetes gives a pod for a service with one port, named http."""
    host, port = address.rsplit(":", 1)
    links = {"SERVICE_HOST": host, "SERVICE_PORT": port, "SERVICE_PORT_HTTP": port}
    links |= {"PORT": f"tcp://{address}", f"PORT_{port}_TCP": f"tcp://{address}"}
    for part, value in {"PROTO": "tcp", "PORT": port, "ADDR": host}.items():
        links[f"PORT_{port}_TCP_{part}"] = value
    start = service.upper().replace("-", "_")
    return {f"{start}_{name}": value for name, value in links.items()}


@pytest.mark.parametrize("address", ["10.0.0.1:8000", "[fd00::1]:80"])
@pytest.mark.parametrize(
    "role", ["", "-gateway", "-flower", "-metrics", "-redis", "-gateways", "-gateway-2", "-metric"]
)
def test_the_variables_of_a_kubernetes_service_change_nothing(monkeypatch, role, address):
    for variable, value in service_links(f"lmworker{role}", address).items():
        monkeypatch.setenv(variable, value)
    check_environment()
    assert UpSettings.load({}).model_fields_set == set()


def test_a_port_that_is_wrong_in_another_way_is_still_refused(monkeypatch):
    monkeypatch.setenv("LMWORKER_GATEWAY_PORT", "http://localhost:8000")
    with pytest.raises(ConfigError, match="gateway_port: "):
        UpSettings.load({})


def test_a_child_process_gets_the_same_settings(monkeypatch):
    settings = Settings.load({"lease": 2.5, "prefix_cache": False, "chat_template": "a b.jinja"})
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.load({}) == settings


@pytest.mark.parametrize(
    ("url", "place"),
    [
        ("redis://", "redis://localhost:6379/0"),
        ("redis://me:sesame@db.test:7000/2", "redis://db.test:7000/2"),
        ("rediss://:sesame@db.test?ssl_cert_reqs=CERT_REQUIRED", "rediss://db.test:6379/0"),
        ("redis+socket://:sesame@/run/r.sock?virtual_host=1", "unix:///run/r.sock"),
        (
            "sentinel://:sesame@a.test;sentinel://:sesame@b.test:1/3?master_name=m",
            "sentinel://a.test:26379;sentinel://b.test:1",
        ),
    ],
)
def test_an_address_prints_without_its_password(url, place):
    address = Address.parse(url)
    assert str(address) == place
    assert "sesame" not in repr(address) + repr(Settings(redis_url=url))


@pytest.mark.parametrize(
    "url",
    [
        *("localhost:6379", "amqp://:sesame@db.test", "redis://:open/sesame@db.test"),
        *("redis://:open#sesame@db.test", "redis://:1?sesame@db.test", "sentinel://a.test"),
        "redis+cluster://:sesame@db.test",
    ],
)
def test_a_wrong_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigError, match="redis_url: ") as refusal:
        Address.parse(url)
    assert "sesame" not in str(refusal.value)


SAMPLES = {
    "device": "CUDA:1",
    "dtype": "FP16",
    "quantization": "Int8",
    "engine": "llama.cpp",
    "log_level": "DEBUG",
    "log_format": "JSON",
    "engine_url": "http://a:1",
    "lease": 1.5,
    "kv_cache_share": 0.5,
    "memory_share": 0.5,
    "models": '[{"model": "a", "max_jobs": 2}]',
    "chunk_interval": 0.01,
    "flower_login": "a:b c",
    "queue": "q",
    "engine_command": "a 'b c'",
    "engine_args": "--a='$b'",
    "key_prefix": "p",
    "api_keys": "k'1, k~2",
    "cors_origins": "*",
    "webhook_hosts": "hooks.example, *.example.com:8443",
    "webhook_secret": "whsec_" + "a" * 32,
}


def sample(name, field):
    if field.annotation is bool:
        return not field.default
    kinds = str(field.annotation)
    return SAMPLES.get(name, 17 if "int" in kinds or "float" in kinds else "a é#b")


def test_every_setting_reads_the_same_from_a_file_a_variable_and_a_flag(tmp_path, monkeypatch):
    @click.command()
    @settings_flags(UpSettings)
    def read(**given):
        return take_settings(UpSettings, given)

    values = {name: sample(name, field) for name, field in UpSettings.model_fields.items()}
    flags = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        flags += {"True": [f"--{flag}"], "False": [f"--no-{flag}"]}.get(
            str(value), [f"--{flag}={value}"]
        )
    (file := tmp_path / "a.toml").write_text(
        "".join(f"{n}={json.dumps(v)}\n" for n, v in values.items())
    )
    from_flags = read(flags, standalone_mode=False)
    assert from_flags.changed(*values) == set(values)
    assert read(["--config", str(file)], standalone_mode=False) == from_flags
    as_typed = {f"LMWORKER_{name.upper()}": str(value) for name, value in values.items()}
    for environment in (as_typed, from_flags.as_environment()):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        assert read([], standalone_mode=False) == from_flags
