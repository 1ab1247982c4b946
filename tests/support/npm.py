"""npm packages that tests use and the project does not carry."""

import hashlib
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path


def node_modules(manifest, cache):
    """A folder with what this package.json asks for. It is installed into `cache` once."""
    installed = cache / hashlib.sha256(manifest.read_bytes()).hexdigest()[:16]
    if not installed.exists():
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            shutil.copy(manifest, folder)
            command = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(command, cwd=folder, check=True, timeout=600)
            with suppress(OSError):  # another run was first
                Path(folder, "node_modules").rename(installed)
    return installed
