"""Brings the German catalogue up to date with the inbox's text, and compiles it. It needs gettext and Django."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CATALOGUE = Path("agentflow/locale/de/LC_MESSAGES/django.po")
# What a reviewer or a guest reads. The admin's pages are marked for translation, but have none.
TRANSLATED = (
    "agentflow/display/numerals.py",
    "agentflow/display/values.py",
    "agentflow/display/words.py",
    "agentflow/engine/commands/answer*.py",
    "agentflow/engine/commands/assigning.py",
    "agentflow/engine/worker/mail.py",
    "agentflow/graph/guest.py",
    "agentflow/inbox/*.py",
    "agentflow/models/pending.py",
    "agentflow/models/shortage.py",
    "templates/agentflow/*.html",
)


def merged(folder: Path) -> Path:
    """A copy of the catalogue in this folder, with today's messages. `makemessages` takes no list of files."""
    for source in (ROOT / CATALOGUE, *(path for pattern in TRANSLATED for path in ROOT.glob(pattern))):
        copy = folder / source.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    (folder / "templates").rename(folder / "agentflow/templates")
    command = [
        sys.executable,
        "-m",
        "django",
        "makemessages",
        "-l",
        "de",
        "--no-location",
        "--no-obsolete",
        "--no-wrap",
    ]
    env = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    subprocess.run(command, cwd=folder / "agentflow", env=env, check=True)
    return folder / CATALOGUE


def compiled(catalogue: Path) -> bytes:
    return subprocess.run(["msgfmt", "--check-format", "-o", "-", catalogue], stdout=subprocess.PIPE, check=True).stdout


def untranslated(catalogue: Path) -> str:
    """With those that gettext has only guessed at."""
    commands = (["msgattrib", only, catalogue] for only in ("--untranslated", "--only-fuzzy"))
    return "".join(subprocess.check_output(command, text=True).partition("\n\n")[2] for command in commands)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        shutil.copy(merged(Path(temporary)), ROOT / CATALOGUE)
    (ROOT / CATALOGUE).with_suffix(".mo").write_bytes(compiled(ROOT / CATALOGUE))
    sys.exit(untranslated(ROOT / CATALOGUE) or None)
