"""Makes the .venv in which the demo and the tests run."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"


def prepare(extras: str) -> None:
    """Installs the checkout with these extras, unless that was done since pyproject.toml last changed."""
    if sys.version_info < (3, 11):  # noqa: UP036 - this runs before pip has checked the version
        sys.exit(f"agentflow needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    os.chdir(ROOT)
    # pip compiles nothing below. With this set, as many containers have it, each new process would compile Django anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    wanted = f"{ROOT} {extras} {(ROOT / 'pyproject.toml').read_text()}"
    installed = VENV / f"installed-{hashlib.sha256(wanted.encode()).hexdigest()[:12]}"
    if installed.exists():
        return
    print(f"Installing .[{extras}] into .venv, which takes a minute the first time...", flush=True)
    install = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
    for command in ([sys.executable, "-m", "venv", str(VENV)], [*install, "--editable", f".[{extras}]"]):
        if subprocess.run(command, check=False).returncode:
            sys.exit("The installation failed. The cause is above.")
    installed.touch()
