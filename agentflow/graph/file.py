"""`File`: a state value whose bytes live in Django's storage, and whose description is all that the state holds."""

import hashlib
import mimetypes
import re
import secrets
import tempfile
import unicodedata
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.files import File as DjangoFile
from django.core.files.storage import Storage, storages
from django.core.files.uploadedfile import UploadedFile
from django.template.defaultfilters import filesizeformat
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext as _
from pydantic_core import core_schema

from agentflow.conf import setting
from agentflow.errors import InvalidState
from agentflow.graph.annotations import Rows

ID = re.compile(r"[0-9a-f]{40}")
"""Eight digits that name the site which stored the bytes, and 32 random ones."""
MARK = "x-file"
ANY_TYPE = "application/octet-stream"
_CONTENT_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,126}/[a-z0-9][\w.+-]{0,126}", re.ASCII)
_PARTS = {"id": str, "name": str, "size": int, "content_type": str, "sha256": str}
_LONGEST_NAME, _CHUNK = 200, 256 * 1024
_JOINERS = "\u200c\u200d"  # invisible, but part of how Persian and emoji are spelt


class File:
    """A file in a run's state. It never changes.

    `File(content)` copies a Django `File` or an upload at once. Verbs and steps' results also take those as they are.
    """

    __slots__ = ("_copy", "_plain")
    _copy: "_Copy | None"
    _plain: dict[str, Any]

    def __init__(self, content: "DjangoFile[Any]") -> None:
        if not isinstance(content, DjangoFile):
            raise TypeError(f"File takes a Django File or an upload, not {type(content).__name__}.")
        name = _clean_name(content.name)
        self._copy = copy = _Copy(content, name)
        kind = _content_type(getattr(content, "content_type", None), name)
        self._plain = {"id": "", "name": name, "size": copy.size, "content_type": kind, "sha256": copy.sha256}

    @property
    def name(self) -> str:
        """As its sender named it, without folders or control characters."""
        return str(self._plain["name"])

    @property
    def size(self) -> int:
        """In bytes."""
        return int(self._plain["size"])

    @property
    def content_type(self) -> str:
        """As its sender claimed, or else as its name suggests. Nothing has checked it against the bytes."""
        return str(self._plain["content_type"])

    def open(self) -> "DjangoFile[Any]":
        """The bytes, for reading. Close it, or use it in a `with`."""
        if self._copy:
            return DjangoFile(self._copy.path.open("rb"), self.name)
        return storage().open(path_of(self._id), "rb")

    def __eq__(self, other: object) -> bool:
        return self._identity == other._identity if isinstance(other, File) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<File {self.name!r}, {self.size:,} bytes>"

    def __deepcopy__(self, memo: Any) -> "File":
        return self

    @property
    def _id(self) -> str:
        """Empty for one that was made from content. That gets a new id each time that it is stored."""
        return str(self._plain["id"])

    @property
    def _identity(self) -> tuple[str, str, str]:
        return self._plain["sha256"], self.name, self.content_type

    def _write(self, id: str) -> None:
        with self.open() as content:
            saved = storage().save(path_of(id), content)
        if saved != path_of(id):
            storage().delete(saved)
            raise ImproperlyConfigured('AGENTFLOW["STORAGE"] renames what it saves. Name a storage that keeps names.')

    def _set_aside(self) -> "File":
        """Stores the bytes for a form that may be shown again. Until a run holds them, `prune` may take them."""
        stored = File._described({**self._plain, "id": _new_id()})
        stored._copy = self._copy
        with suppress(FileNotFoundError):  # it took them at once. The verb then stores them again
            stored._write(stored._id)
        return stored

    @classmethod
    def _described(cls, plain: Mapping[str, Any]) -> "File":
        file = cls.__new__(cls)
        file._plain, file._copy = {name: plain[name] for name in _PARTS}, None
        return file

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(
            _validate,
            serialization=core_schema.plain_serializer_function_ser_schema(_serialize, info_arg=True),
            metadata={MARK: True, "pydantic_js_functions": [lambda *_: json_schema()]},
        )


class _Copy:
    """Bytes that wait to be stored, in a temporary file that goes with this object."""

    def __init__(self, content: "DjangoFile[Any]", name: str) -> None:
        limit, digest, self.size = setting("MAX_FILE_BYTES"), hashlib.sha256(), 0
        if isinstance(content, UploadedFile) and (content.size or 0) > limit:
            raise _too_large(name, limit)
        with ExitStack() as stack:
            if content.closed:
                try:
                    stack.enter_context(content.open("rb"))
                except (ValueError, OSError):
                    advice = "If it is a temporary one, wrap it in agentflow.File() while it is open."
                    raise InvalidState(f"The file {name!r} is closed, and cannot be opened. {advice}") from None
            descriptor, path = tempfile.mkstemp(".agentflow", dir=settings.FILE_UPLOAD_TEMP_DIR)
            self.path = Path(path)
            discard = weakref.finalize(self, self.path.unlink, missing_ok=True)
            target = stack.enter_context(open(descriptor, "wb"))
            for chunk in DjangoFile.chunks(content, _CHUNK):
                data = chunk.encode() if isinstance(chunk, str) else chunk
                self.size += len(data)
                if self.size > limit:
                    discard()
                    raise _too_large(name, limit)
                digest.update(data)
                target.write(data)
        self.sha256 = digest.hexdigest()


def _too_large(name: str, limit: int) -> InvalidState:
    facts = {"name": name, "limit": filesizeformat(limit)}
    return InvalidState(_("“%(name)s” is too large. A file can be at most %(limit)s.") % facts)


def storage() -> Storage:
    return storages[setting("STORAGE")]


def site() -> str:
    """Keeps apart the files of databases that share a storage, or each would prune the others' as leftovers."""
    return salted_hmac("agentflow.File", str(settings.DATABASES["default"]["NAME"]), algorithm="sha256").hexdigest()[:8]


def folder_of(site: str) -> str:
    return f"agentflow-files/{site}"


def path_of(id: str) -> str:
    """Nothing that a sender chose is part of it."""
    return f"{folder_of(id[:8])}/{id[8:]}"


def json_schema() -> dict[str, Any]:
    described = {name: {"type": "integer" if kind is int else "string"} for name, kind in _PARTS.items()}
    return {"type": "object", MARK: True, "properties": {**described, "upload": {"type": "string"}}}


def _new_id() -> str:
    return site() + secrets.token_hex(16)


def _validate(value: Any, info: core_schema.ValidationInfo) -> File:
    try:
        return _read(value, info.context)
    except InvalidState as error:
        raise ValueError(str(error)) from None


def _read(value: Any, found: Any) -> File:
    """A description opens bytes, so only one that we stored is believed. Any other may only pick from `offered`."""
    if isinstance(value, File):
        return value
    if isinstance(value, DjangoFile):
        return File(value)
    if not (isinstance(found, Rows) and isinstance(value, dict)):
        raise ValueError(f"expected a Django File or an upload, not {type(value).__name__}")
    if found.offered is not None:
        return _offered(value, found.offered)
    if not (all(isinstance(value.get(name), kind) for name, kind in _PARTS.items()) and ID.fullmatch(value["id"])):
        raise ValueError("expected a stored file")
    found.files[value["id"]] = file = File._described(value)
    return file


def _offered(value: dict[str, Any], offered: Mapping[str, Mapping[str, File]]) -> File:
    for part, files in offered.items():
        if isinstance(name := value.get(part), str) and name in files:
            return files[name]
    raise ValueError('expected a file that this value already holds, or {"upload": NAME} for one sent along with it')


def _serialize(value: Any, info: core_schema.SerializationInfo) -> dict[str, Any]:
    file = File(value) if isinstance(value, DjangoFile) else value  # pydantic does not validate inside a dataclass
    if not isinstance(file, File):
        raise ValueError(f"expected a Django File or an upload, not {type(value).__name__}")
    if not isinstance(info.context, Rows):
        return dict(file._plain)
    id = file._id or _new_id()
    info.context.files[id] = file
    return {**file._plain, "id": id}


def _clean_name(given: Any) -> str:
    name = re.split(r"[/\\]", str(given or ""))[-1]
    # A directional override would let "fdp.exe" read as "exe.pdf".
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    name = "".join(one for one in name if one in _JOINERS or unicodedata.category(one) not in hidden).strip()
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME - 21]}…{name[-20:]}"
    return name if name.strip(".") else "file"


def _content_type(claimed: Any, name: str) -> str:
    kind = str(claimed or "").partition(";")[0].strip().lower()
    if _CONTENT_TYPE.fullmatch(kind) and kind != ANY_TYPE:
        return kind
    guessed, encoding = mimetypes.guess_type("file" + Path(name).suffix)
    return guessed if guessed and not encoding else ANY_TYPE
