"""Plugins as users have them: built, installed by pip and found by a new process."""

import json
import os
import subprocess
import sys

import pytest

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "acme"
version = "1"

[project.entry-points."opstrata.platforms"]
absent = "acme:absent"
bad-import = "acme.gone:detect"
bad-result = "acme:wrong"
rocket = "acme:detect"
"""

PLUGIN = """
from opstrata.platforms import Platform, current_platform

ASKED_WHILE_LOADING = current_platform.kind

def absent(): return None
def wrong(): return "acme.Platform"
def detect(): return Platform("oot", "Acme Rocket", features={"bf16"})
"""

PROGRAM = """
import json, warnings
from opstrata.platforms import get_platform, use_platform

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    seen = {str(device): get_platform(device).name for device in (None, "meta", "privateuseone")}
    seen["cpu"] = get_platform("cpu").kind
    with use_platform("h100"), use_platform("rocket"):
        seen["named"] = get_platform("cpu").name
seen["warnings"] = [str(each.message) for each in caught if "plugin" in str(each.message)]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    (source / "pyproject.toml").write_text(PYPROJECT)
    (source / "acme").mkdir()
    (source / "acme/__init__.py").write_text(PLUGIN)
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    install = [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source]
    subprocess.run(install, check=True)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "OPSTRATA_PLATFORM": ""}
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM], env=env))


def test_an_installed_plugin_is_the_accelerator_and_serves_its_own_devices(seen):
    assert seen["None"] == seen["meta"] == seen["privateuseone"] == "Acme Rocket"
    assert seen["cpu"] == "cpu"


def test_a_plugin_can_be_chosen_by_name(seen):
    assert seen["named"] == "Acme Rocket"


def test_each_broken_plugin_gets_one_warning_that_names_it(seen):
    first, second = seen["warnings"]
    assert "'bad-import' (acme.gone:detect): ModuleNotFoundError" in first
    assert "'bad-result' (acme:wrong): TypeError: it must return a Platform or None" in second
