"""The client's bounds are wide and tested. The tight ones belong to what extends Celery."""

import tomllib

import celery
import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from lmworker import ConfigError
from lmworker.settings import Settings
from lmworker.worker.celery_app import CELERY_RELEASE, create_app
from tests.support.fleet import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def specifiers(lines):
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {each.name: each.specifier for each in requirements}


def bound(specifier, operator):
    [version] = [Version(each.version) for each in specifier if each.operator == operator]
    return version


def test_each_lower_bound_is_the_release_that_is_tested():
    tested = specifiers((ROOT / "tests/oldest/requirements.txt").read_text().splitlines())
    for name, specifier in specifiers(PROJECT["dependencies"]).items():
        assert bound(specifier, ">=") == bound(tested[name], "=="), name


@pytest.mark.parametrize("extra", ["worker", "flower"])
@pytest.mark.parametrize("name", ["celery", "kombu"])
def test_what_extends_celery_pins_its_release(extra, name):
    specifier = specifiers(PROJECT["optional-dependencies"][extra])[name]
    major, minor = CELERY_RELEASE
    assert bound(specifier, ">=").release == (major, minor)
    assert bound(specifier, "<").release == (major, minor + 1)


def test_a_worker_on_a_backends_older_celery_names_the_extra(monkeypatch):
    monkeypatch.setattr(celery, "version_info", (5, 4, 0))
    app = create_app(Settings(), set_as_current=False)
    with pytest.raises(ConfigError, match=r"lmworker\[worker\]"):
        app.Worker()
