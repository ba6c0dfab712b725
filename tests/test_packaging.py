"""The package as users get it: built, then installed outside the checkout with one extra.

Downloading torch for each environment would take minutes. Instead, an environment gets links to
just those installed distributions that the wheel's metadata asks for. Everything else is absent,
and pip, with no index, checks that nothing more is needed.
"""

import importlib.metadata
import json
import os
import shutil
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import ckpt_callbacks
from tests.events import scalars
from tests.scripts import ROOT, run

FRAMEWORKS = ("accelerate", "lightning", "transformers")
JOB = Path(__file__).with_name("installed_job.py")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, so that builds leave nothing in it and take nothing stale."""
    folder = tmp_path_factory.mktemp("source") / "project"
    lines = (ROOT / ".gitignore").read_text(encoding="utf-8").split()
    ignored = shutil.ignore_patterns(".git", *(line.strip("/") for line in lines))
    return shutil.copytree(ROOT, folder, ignore=ignored)


@pytest.fixture(scope="module")
def git_url(source):
    # Variables such as GIT_DIR, which a git hook sets, would aim these commands at the checkout.
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull}
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        run(*git, *command, env=env)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    """The sdist, and the wheel that is made from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(built):
    return built / f"ckpt_callbacks-{ckpt_callbacks.__version__}-py3-none-any.whl"


def metadata_of(wheel):
    folder = f"ckpt_callbacks-{ckpt_callbacks.__version__}.dist-info/"
    return importlib.metadata.PathDistribution(zipfile.Path(wheel, folder))


def requirements(distribution, extra=""):
    every = map(Requirement, distribution.requires or ())
    return [r for r in every if r.marker is None or r.marker.evaluate({"extra": extra})]


def closure(wanted):
    """The installed distributions that these requirements need, directly or not."""
    seen, waiting = set(), list(wanted)
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += requirements(importlib.metadata.distribution(name), extra)
    return [importlib.metadata.distribution(name) for name in {name for name, _ in seen}]


def linked_environment(folder, distributions):
    """Returns its folder of programs."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    for distribution in distributions:
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():  # namespace packages share their top folder
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin"


def package_files():
    files = (path for path in (ROOT / "ckpt_callbacks").rglob("*") if path.is_file())
    return {f.relative_to(ROOT).as_posix() for f in files if "__pycache__" not in f.parts}


def test_wheel_holds_the_whole_package_its_licence_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    contents = {name for name in names if ".dist-info/" not in name}
    assert contents == package_files()
    assert {"ckpt_callbacks/py.typed", "ckpt_callbacks/_outputs/html/page.html"} <= contents
    licence = metadata_of(wheel).read_text("licenses/LICENSE")
    assert licence == (ROOT / "LICENSE").read_text(encoding="utf-8")


def test_sdist_holds_the_whole_package_and_its_licence(built):
    (sdist,) = built.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= package_files() | {"LICENSE", "README.md", "pyproject.toml"}


def test_lower_bounds_are_the_versions_that_make_test_oldest_runs(wheel):
    lines = (ROOT / "constraints-oldest.txt").read_text(encoding="utf-8").splitlines()
    tested = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    for extra in (*FRAMEWORKS, "fast"):
        for requirement in requirements(metadata_of(wheel), extra):
            (bound,) = requirement.specifier
            assert bound.operator == ">="
            assert Version(bound.version) == Version(tested[requirement.name]), requirement


@pytest.mark.parametrize("extra", ["lightning", "accelerate"])
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_does_its_job_with_one_extra_alone(origin, extra, wheel, git_url, tmp_path):
    wanted = requirements(metadata_of(wheel), extra)
    if origin == "git":
        wanted.append(Requirement("setuptools"))  # to build it
    programs = linked_environment(tmp_path / "environment", closure(wanted))
    # No settings of this machine's, which could give pip another place to find packages.
    env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "OMP_NUM_THREADS": "1"}
    url = git_url if origin == "git" else wheel.as_uri()
    pip = (sys.executable, "-m", "pip", "--python", programs / "python", "install")
    flags = ("--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    run(*pip, *flags, f"ckpt-callbacks[{extra}] @ {url}", env=env)

    run(programs / "python", shutil.copy(JOB, tmp_path), extra, env=env)

    result = json.loads(Path("result.json").read_text(encoding="utf-8"))
    assert Path(result["package"]).is_relative_to(tmp_path / "environment")
    assert result["stopped_by"] == [["not-in-optimizer", ["2.bias", "2.weight"]]]
    assert {value for _, value in scalars("healthy")["update_rate/all"]} == {1}
    assert set(result["import_errors"]) == set(FRAMEWORKS) - {extra}
    for missing, message in result["import_errors"].items():
        assert f'pip install "ckpt-callbacks[{missing}]"' in message

    if origin == "wheel":
        command = (programs / "ckpt-callbacks", "compare", "before.pt", "after.pt")
        run(*command, "--html", "report.html", env=env)
        assert "2.weight" in Path("report.html").read_text(encoding="utf-8")


def test_importing_the_package_loads_no_framework():
    output = run(sys.executable, "-c", "import sys, ckpt_callbacks; print(*sys.modules)")
    loaded = {name.partition(".")[0] for name in output.split()}
    assert "ckpt_callbacks" in loaded
    assert not loaded & {*FRAMEWORKS, "pytorch_lightning", "torch", "numba", "tensorboard"}
