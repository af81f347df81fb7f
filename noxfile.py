"""Checks and tests. Plain `nox` runs the default sessions; `nox --list` shows the rest.

torch takes several GB, so each release of it is installed once, with pytest, under .nox/shared.
Each session's environment reaches it through a .pth file. Arguments after `--` go to pytest.
"""

import functools
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent
# torch and triton. A build of torch for a GPU brings the triton that it was tested with.
USUAL = (os.environ.get("OPSTRATA_NOX_TORCH", "2.13.0"), ">=3.6")
COMPAT = {"oldest": ("2.11.*", "==3.6.*"), "newest": ("2.16.*", "==3.9.*")}

MODULES = {
    "platforms": "platforms",
    "kernel-signatures": "signatures",
    "core-ops": "core",
    "emulator": "emulator",
    "harness": "harness",
    "verify": "verify",
    "kernels": "kernels",
    "bench": "bench",
}
BENEATH = {
    "platforms": [],
    "kernel-signatures": [],
    "core-ops": ["platforms"],
    "emulator": ["platforms"],
    "harness": ["platforms", "kernel-signatures", "core-ops"],
    "verify": ["platforms", "kernel-signatures", "core-ops", "emulator", "harness"],
    "kernels": ["platforms", "kernel-signatures", "core-ops"],
    "bench": [package for package in MODULES if package != "bench"],
}
EXTRAS = {"platforms": "[nvml]", "kernels": "[transformers]", "bench": "[plots]"}
TEST_TOOLS = ("pytest>=8", "pytest-xdist", "hypothesis", "hatchling>=1.27", "nvidia-ml-py")
LINTERS = ("ruff~=0.17.0", "clang-format~=21.1")
MYPY = "mypy~=2.5.0"
QUICK = "not network and not exhaustive"
EMULATED = ("--emulate-gpu=h100", "--emulate-devices=2")


def scheme(environment: Path, part: str) -> Path:
    folders = {"base": str(environment), "platbase": str(environment)}
    name = "venv" if "venv" in sysconfig.get_scheme_names() else sysconfig.get_default_scheme()
    return Path(sysconfig.get_path(part, name, folders))


def share_torch(session: nox.Session, into: Path, versions: tuple[str, str] = USUAL) -> None:
    torch, triton = versions
    python = f"py{sys.version_info.major}{sys.version_info.minor}"
    shared = ROOT / ".nox" / "shared" / f"{python}-torch{torch.removesuffix('.*')}"
    done = shared / "has-torch-and-test-tools"
    if not done.exists():
        session.run(sys.executable, "-m", "virtualenv", "--clear", str(shared), external=True)
        wanted = [f"torch=={torch}", f"triton{triton}; sys_platform == 'linux'", "numpy"]
        wanted += TEST_TOOLS
        pip = str(scheme(shared, "scripts") / "pip")
        session.run(pip, "install", *wanted, external=True, silent=True)
        done.touch()
    (scheme(into, "purelib") / "shared-torch.pth").write_text(str(scheme(shared, "purelib")))


@functools.cache
def wheel_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def wheel(session: nox.Session, package: str) -> str:
    """Built once in each run, so that the tests see what a user would install."""
    folder = Path(wheel_folder().name, package)
    if not folder.exists():
        with session.chdir(ROOT / "packages" / package):
            build = ("python", "-m", "hatchling", "build", "-t", "wheel", "-d", str(folder))
            session.run(*build, silent=True)
    return str(next(folder.glob("*.whl")))


def install(
    session: nox.Session, packages: list[str], extras: bool, versions: tuple[str, str] = USUAL
) -> None:
    """The last package gets its extras; with `extras`, all do."""
    share_torch(session, Path(session.virtualenv.location), versions)
    wheels = {package: wheel(session, package) for package in packages}
    session.install("--no-compile", "--force-reinstall", "--no-deps", *wheels.values())
    for package in packages if extras else packages[-1:]:
        wheels[package] += EXTRAS.get(package, "")
    session.install("--no-compile", *wheels.values())


def pytest(session: nox.Session, marks: str, *arguments: str, workers: int = 2) -> None:
    # Two workers that spin while they wait for each other's threads are slower than one.
    env = {"OMP_WAIT_POLICY": "passive"} if workers else {}
    env["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Spares Inductor half a minute of probing the compiler.
    options = ["-q", "-m", marks, f"-n{workers}", "--dist=worksteal" if workers else "--dist=no"]
    session.run("python", "-m", "pytest", *options, *arguments, *session.posargs, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, on the tests too, and clang-format on the emulator's core."""
    session.install(*LINTERS)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    sources = [*ROOT.glob("packages/*/src/**/*.cpp"), *ROOT.glob("packages/*/src/**/*.h")]
    session.run("clang-format", "--dry-run", "-Werror", *map(str, sources), log=False)


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the sources."""
    share_torch(session, Path(session.virtualenv.location))
    session.install(MYPY, "huggingface-hub", "msgspec", "platformdirs", "pytest", "rich", "typer")
    session.run("mypy")


@nox.session
def layers(session: nox.Session) -> None:
    """import-linter: no package imports one above it."""
    session.install("import-linter")
    sources = os.pathsep.join(str(ROOT / "packages" / package / "src") for package in MODULES)
    session.run("lint-imports", env={"PYTHONPATH": sources})


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual and the API reference into build/site. A warning is an error."""
    session.install("zensical~=0.1.6", "mkdocstrings-python~=2.0", "ruff")  # For the signatures.
    session.run("python", "scripts/gather_docs.py")
    session.run("zensical", "build", "--clean", "--strict")


@nox.session
@nox.parametrize("name", [nox.param(package, id=package) for package in MODULES])
def package(session: nox.Session, name: str) -> None:
    """One package's tests, with only that package and what it declares."""
    present = [*BENEATH[name], name]
    install(session, present, extras=False)
    absent = [f"opstrata.{module}" for other, module in MODULES.items() if other not in present]
    leaks = f"[m for m in {absent} if importlib.util.find_spec(m)]"
    session.run("python", "-c", f"import importlib.util, sys; sys.exit({leaks} or 0)")
    small = name in ("platforms", "kernel-signatures", "harness")
    pytest(session, QUICK, f"packages/{name}/tests", workers=0 if small else 2)


@nox.session
def stack(session: nox.Session) -> None:
    """The packages together, the examples and the docs. Then the GPU's tests, emulated."""
    install(session, list(MODULES), extras=True)
    pytest(session, f"not gpu and {QUICK}", "tests")
    pytest(session, f"gpu and {QUICK}", *EMULATED)


@nox.session(default=False, venv_backend="none")
def dev(session: nox.Session) -> None:
    """Make .venv, in which every package is editable, with the tools for tests and checks."""
    environment = ROOT / ".venv"
    session.run(sys.executable, "-m", "virtualenv", "-q", str(environment))
    share_torch(session, environment)
    editable = [f"--editable=packages/{each}{EXTRAS.get(each, '')}" for each in MODULES]
    tools = (*LINTERS, MYPY, "import-linter", "pre-commit")
    pip = str(scheme(environment, "scripts") / "pip")
    session.run(pip, "install", "-q", *editable, *tools)
    session.run(pip, "install", "-q", "--ignore-installed", "--no-deps", "pytest")  # Its command.
    session.log("Run `. .venv/bin/activate`, and then `pre-commit install`.")


@nox.session(default=False)
def suites(session: nox.Session) -> None:
    """Others' tests and whole engines on the emulator. See `nox -s suites -- --help`."""
    install(session, ["platforms", "core-ops", "emulator"], extras=False)
    session.run("python", "scripts/outside_suites.py", *session.posargs)


@nox.session(default=False)
def tensor_cores(session: nox.Session) -> None:
    """`tl.dot` against results from real GPUs: `nox -s tensor_cores -- FOLDER`."""
    install(session, ["platforms", "emulator"], extras=False)
    session.run("python", "scripts/tensor_cores.py", *session.posargs)


@nox.session(default=False)
def estimates(session: nox.Session) -> None:
    """`gpu.estimate` against times from real GPUs: `nox -s estimates -- FOLDER`."""
    install(session, ["platforms", "emulator"], extras=False)
    session.install("-r", "scripts/engines/requirements.txt")
    session.run("python", "scripts/estimates/error.py", *session.posargs)


@nox.session(default=False)
def catalogue_estimates(session: nox.Session) -> None:
    """Estimates of the catalogue beside a copy, and beside vLLM's and Liger's Triton kernels."""
    install(session, list(MODULES), extras=False)
    session.install("-r", "scripts/engines/requirements.txt")
    session.run("python", "scripts/estimates/catalogue.py", *session.posargs)


@nox.session(default=False)
def exhaustive(session: nox.Session) -> None:
    """The long forms of the tests that plain `nox` samples."""
    install(session, list(MODULES), extras=True)
    pytest(session, "exhaustive and not gpu and not network")
    pytest(session, "gpu and exhaustive and not network", *EMULATED)


@nox.session(default=False)
def network(session: nox.Session) -> None:
    """Tests that download SmolLM2-135M or the engines, or need Liger or TokenSpeed's Triton."""
    install(session, list(MODULES), extras=True)
    session.install("--no-deps", "liger-kernel", "tokenspeed-triton")
    session.install("regex")  # vLLM's `ir` imports it.
    pytest(session, "network", workers=0)


@nox.session(default=False)
@nox.parametrize("which", [nox.param(which, id=which) for which in COMPAT])
def compat(session: nox.Session, which: str) -> None:
    """The tests on the oldest and the newest supported torch and triton."""
    install(session, list(MODULES), extras=True, versions=COMPAT[which])
    pytest(session, QUICK)
    pytest(session, f"gpu and {QUICK}", *EMULATED)


@nox.session(default=False)
@nox.parametrize("triton", [nox.param(release, id=release) for release in ("3.7", "3.8")])
def launches(session: nox.Session, triton: str) -> None:
    """Replayed launches against Triton's own, on the releases between those of `compat`."""
    install(session, list(MODULES), extras=False)
    session.install("--no-deps", "--ignore-installed", f"triton=={triton}.*")
    wrong_release = f"not triton.__version__.startswith('{triton}.')"
    session.run("python", "-c", f"import sys, triton; sys.exit({wrong_release})")
    pytest(session, QUICK, "tests/test_catalogue_launches.py", "tests/test_c_launcher.py")


@nox.session(default=False)
def build(session: nox.Session) -> None:
    """Build sdists and wheels into dist/, install them outside the checkout, and run them."""
    session.install("build")
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)
    for folder in (*(ROOT / "packages" / package for package in MODULES), ROOT):
        command = ("python", "-m", "build", "--outdir", str(dist), str(folder))
        session.run(*command, env={"OPSTRATA_RELEASE": "1"}, silent=True)

    git = f"git+{ROOT.as_uri()}"
    pinned = [f"{git}#subdirectory=packages/{package}" for package in ("platforms", "core-ops")]
    alone = (
        "import importlib.util, sys, opstrata.core;"
        "assert 'triton' not in sys.modules;"
        "assert not any(importlib.util.find_spec('opstrata.' + m)"
        " for m in ('signatures', 'emulator', 'harness', 'verify', 'kernels', 'bench'))"
    )
    emulator = [f"{git}#subdirectory=packages/{package}" for package in ("platforms", "emulator")]
    example = str(ROOT / "examples" / "emulated_launch.py")
    verifier = [f"{git}#subdirectory=packages/{each}" for each in (*BENEATH["verify"], "verify")]
    from_wheels = ["--find-links", str(dist), str(next(dist.glob("opstrata-*.whl")))]
    for requirements, command in (
        (from_wheels, ["opstrata", "bench", "--json", "results.json"]),
        ([git], ["opstrata", "explain", "rms_norm"]),
        (pinned, ["python", "-c", alone]),
        (emulator, ["python", "-m", "opstrata.emulator", "--strict", example]),
        (verifier, ["python", str(ROOT / "examples" / "stride_bug.py")]),
        (verifier, ["opstrata", "verify", "--help"]),
    ):
        with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
            environment = Path(outside, "env")
            session.run(sys.executable, "-m", "virtualenv", "-q", str(environment), external=True)
            share_torch(session, environment)
            scripts = scheme(environment, "scripts")
            session.run(str(scripts / "pip"), "install", *requirements, external=True, silent=True)
            session.run(str(scripts / command[0]), *command[1:], external=True)
