"""A storage like an object store: flat keys, no local paths, and no error for listing a prefix that has nothing."""

import shutil
from pathlib import Path
from urllib.parse import quote, unquote

from django.conf import settings
from django.core.files import File
from django.core.files.storage import Storage


class Bucket(Storage):
    def __init__(self, location):
        self._folder = Path(location)

    def _object(self, name):
        return self._folder / quote(name, safe="")

    def _open(self, name, mode="rb"):
        return File(self._object(name).open(mode), name)

    def _save(self, name, content):
        with self._object(name).open("xb") as target:
            shutil.copyfileobj(content, target)
        return name

    def exists(self, name):
        return self._object(name).exists()

    def delete(self, name):
        self._object(name).unlink(missing_ok=True)

    def listdir(self, path):
        names = (unquote(one.name) for one in self._folder.iterdir())
        return [], [name.removeprefix(f"{path}/") for name in names if name.startswith(f"{path}/")]


def storages_in(folder):
    """A STORAGES setting whose default is a bucket in this folder."""
    folder.mkdir(exist_ok=True)
    bucket = {"BACKEND": f"{__name__}.Bucket", "OPTIONS": {"location": str(folder)}}
    return {"staticfiles": settings.STORAGES["staticfiles"], "default": bucket}
