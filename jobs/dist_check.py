"""Build the source archive and the wheel into dist/, then install and use them as a newcomer would.

python jobs/dist_check.py [CASE...]

Needs only the standard library and git. pip keeps its settings and its cache; cnewscls gets an empty home.
"""

import csv
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = ROOT / "jobs" / "demo" / "sample"
PINS = ("--constraint", ROOT / "constraints.txt")
NOBODY = 65534
USERS_EXTRAS = ("dask", "encoder", "excel", "llm", "pages")


def run(*command: str | Path, **options: Any) -> None:
    print(f"$ {shlex.join(map(str, command))}", flush=True)
    if code := subprocess.run(command, **options).returncode:
        sys.exit(f"That failed with exit code {code}.")


def output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout.strip()


class Newcomer:
    """A new environment, an empty home, and a folder to work in that holds the sample as cnews/."""

    def __init__(self, folder: Path, python: str = sys.executable) -> None:
        self.venv, self.home, self.work, self.temp = (
            folder / name for name in ("venv", "home", "work", "temp")
        )
        self.python = self.venv / "bin" / "python"
        self.user: dict[str, Any] = {}
        shutil.copytree(SAMPLE, self.work / "cnews")
        self.home.mkdir()
        self.temp.mkdir()
        run(python, "-m", "venv", self.venv)
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CNEWSCLS_", "XDG_", "NUMBA_", "PYTHON"))
        } | {"HOME": str(self.home), "TMPDIR": str(self.temp)}
        self.env["OMP_NUM_THREADS"] = "1"  # torch's threads spin for each other when CI keeps the cores busy
        # pkuseg's model comes from pip's index, and an empty home would hide a mirror that is set there.
        if mirror := re.search(
            r"^global\.index-url='(.*)'", output(self.python, "-m", "pip", "config", "list"), re.M
        ):
            self.env.setdefault("PIP_INDEX_URL", mirror[1])

    def install(self, *arguments: str | Path) -> None:
        run(self.python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments, cwd=self.work)

    def run(self, program: str, *arguments: str | Path) -> None:
        run(self.venv / "bin" / program, *arguments, cwd=self.work, env=self.env, **self.user)

    def classify(self) -> list[str]:
        self.run("cnewscls", "classify", "cnews/cnews.test.txt", "out.csv")
        with (self.work / "out.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        lines = (SAMPLE / "cnews.test.txt").read_text("utf-8").splitlines()
        if [(f"{row['label']}\t{row['text']}", row["pred_status"]) for row in rows] != [
            (x, "ok") for x in lines
        ]:
            sys.exit(f"{self.work / 'out.csv'} does not hold one labelled row for each line of the input.")
        return [row["pred_label"] for row in rows]

    def walk(self) -> list[str]:
        self.run("cnewscls", "train")
        self.run("cnewscls", "export-onnx")
        self.run("cnewscls", "info")
        return self.classify()


class Cases:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.source = scratch / "source"

    @functools.cached_property
    def built(self) -> Path:
        """The wheel. It is made from the source archive, which proves that too."""
        for name in output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
            if (ROOT / name).is_file():
                (self.source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self.source / name)
        builder = Newcomer(self.scratch / "build")
        builder.install(*PINS, "build")
        run(builder.python, "-m", "build", self.source, stdout=subprocess.DEVNULL)
        shutil.copytree(self.source / "dist", ROOT / "dist", dirs_exist_ok=True)
        (wheel,) = self.source.glob("dist/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            packed = {name for name in archive.namelist() if ".dist-info/" not in name}
        files = {path.relative_to(self.source).as_posix() for path in self.source.glob("cnewscls/**/*.*")}
        if different := sorted(packed ^ {name for name in files if "__pycache__" not in name}):
            sys.exit(f"The wheel and the package folder differ in: {', '.join(different)}")
        return wheel

    @functools.cached_property
    def trained(self) -> tuple[Path, list[str]]:
        user = Newcomer(self.scratch / "wheel")
        user.install(*PINS, self.built)
        return user.work / "model", user.walk()

    def wheel(self) -> None:
        print(f"{len(self.trained[1])} rows labelled.")

    def git(self) -> None:
        user = Newcomer(self.scratch / "git")
        user.install(*PINS, f"git+{ROOT.as_uri()}")
        user.walk()

    def read_only(self) -> None:
        """Permissions do not bind root, so root runs this as nobody, on a Python that nobody may read."""
        root = os.getuid() == 0
        private = root and any(
            not folder.stat().st_mode & 1 for folder in Path(sys.executable).resolve().parents
        )
        user = Newcomer(self.scratch / "read-only", "/usr/bin/python3" if private else sys.executable)
        user.install(*PINS, self.built)
        run("chmod", "-R", "a+rX,a-w", user.venv, user.home)
        if root:
            run("chown", "-R", str(NOBODY), user.work, user.temp)
            user.user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        writable = "import os, sys; sys.exit(any(os.access(path, os.W_OK) for path in sys.argv[1:]))"
        user.run("python", "-c", writable, user.home, *user.venv.glob("lib/*/site-packages/cnewscls"))
        user.walk()
        run("chmod", "-R", "u+w", user.venv, user.home)

    def worker(self) -> None:
        model, labels = self.trained
        user = Newcomer(self.scratch / "worker")
        user.install(*PINS, "--requirement", ROOT / "export" / "requirements.txt")
        user.install("--no-deps", self.built)
        user.run(
            "python", "-c", "import importlib.util, sys; sys.exit(bool(importlib.util.find_spec('torch')))"
        )
        shutil.copytree(model / "serving", user.work / "model" / "serving")
        shutil.copy(model / "manifest.json", user.work / "model")
        user.run("cnewscls", "info")
        if user.classify() != labels:
            sys.exit("The worker's labels differ from the full install's.")

    def lowest(self) -> None:
        """Each lower bound as an exact version. The tests run too, since the commands use less."""
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        extras = project["optional-dependencies"]
        needs = [*project["dependencies"], *(need for name in USERS_EXTRAS for need in extras[name])]
        user = Newcomer(self.scratch / "lowest")
        user.install(f"{self.built}[dev]", *(need.replace(">=", "==") for need in needs))
        user.walk()
        run(user.python, "-m", "pytest", "-q", "-n", "2", cwd=self.source, env=user.env)

    def python312(self) -> None:
        user = Newcomer(self.scratch / "python312", "python3.12")
        user.install(self.built)
        user.walk()


def main(names: list[str]) -> None:
    known = ["wheel", "git", "read-only", "worker", "lowest", "python312"]
    if unknown := set(names) - set(known):
        sys.exit(f"There is no case {unknown.pop()!r}. The cases are: {', '.join(known)}.")
    scratch = Path(tempfile.mkdtemp(prefix="cnewscls-dist-"))
    scratch.chmod(0o755)
    print(f"Working in {scratch}, which is kept if a case fails.")
    cases = Cases(scratch)
    for name in names or known:
        start = time.monotonic()
        getattr(cases, name.replace("-", "_"))()
        print(f"== {name}: passed in {time.monotonic() - start:.0f} s", flush=True)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(sys.argv[1:])
