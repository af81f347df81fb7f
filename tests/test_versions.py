"""Each commit has a version of its own, however it is fetched, and siblings are pinned to it."""

import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder

ROOT = Path(__file__).parent.parent


@pytest.fixture
def repository(tmp_path):
    root = tmp_path / "repository"
    package = root / "packages" / "core-ops"
    shutil.copytree(ROOT / "packages" / "core-ops", package, symlinks=True)
    for name in ("hatch_build.py", ".gitattributes"):
        shutil.copy(ROOT / name, root)
    git(root, "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "First")
    return root


def git(root, *arguments):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *author, *arguments]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout


def metadata_of(root):
    return SdistBuilder(str(root / "packages" / "core-ops")).metadata


def test_a_new_commit_has_a_new_local_version_that_its_siblings_must_have(repository):
    first = metadata_of(repository).version
    git(repository, "commit", "--allow-empty", "-m", "Second")
    second = metadata_of(repository)
    assert first != second.version
    assert re.fullmatch(
        r"0\.2\.dev\d{14}\+g" + git(repository, "rev-parse", "HEAD")[:10], second.version
    )
    assert f"opstrata-platforms=={second.version}" in second.core.dependencies


def test_an_archive_and_an_sdist_keep_the_commits_version(repository, tmp_path):
    version = metadata_of(repository).version
    git(repository, "archive", "--prefix=archive/", "-o", tmp_path / "archive.tar", "HEAD")
    (sdist,) = SdistBuilder(str(repository / "packages" / "core-ops")).build(
        directory=str(tmp_path)
    )
    for archive in (tmp_path / "archive.tar", sdist):
        with tarfile.open(archive) as contents:
            contents.extractall(tmp_path, filter="data")
    assert metadata_of(tmp_path / "archive").version == version
    assert SdistBuilder(sdist.removesuffix(".tar.gz")).metadata.version == version
