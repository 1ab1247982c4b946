"""Encrypts and decrypts with data keys. `cryptography` is imported only once a secret is met.

A token is a data key's id, a dot, and a Fernet token. Unwrapped keys are kept in memory by id. Which id to encrypt
under is never kept there, since the key's row may have been rolled back.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple
from uuid import UUID

from django.utils.crypto import salted_hmac

from agentflow.conf import setting
from agentflow.errors import UnreadableSecret
from agentflow.graph import secret
from agentflow.models.data_key import DataKey

if TYPE_CHECKING:
    from cryptography.fernet import Fernet, MultiFernet

_ALTERED = "Its stored form has been altered. Restore it from a backup, or edit the run."


class _Unwrapped(NamedTuple):
    key: bytes
    fernet: "Fernet"


def master() -> "MultiFernet":
    """`KEYS`: the first encrypts, and all decrypt."""
    if not setting("KEYS"):
        raise UnreadableSecret("Secrets need a key, and AGENTFLOW['KEYS'] has none.")
    from cryptography.fernet import Fernet, MultiFernet

    return MultiFernet([Fernet(key) for key in setting("KEYS")])


def new_key(root: UUID) -> DataKey:
    """For the caller to insert. It can be used at once."""
    wrapper = master()
    from cryptography.fernet import Fernet

    key = Fernet.generate_key()
    row = DataKey(root_id=root, wrapped=wrapper.encrypt(key).decode())
    _slot(row.pk.hex, *setting("KEYS")).append(_Unwrapped(key, Fernet(key)))
    return row


def check(id: str) -> None:
    """Raises if this process cannot use the data key."""
    _unwrapped(id)


def encrypt(id: str, data: bytes) -> str:
    return f"{id}.{_unwrapped(id).fernet.encrypt(data).decode()}"


def decrypt(token: str) -> bytes:
    id, _, rest = token.partition(".")
    fernet = _unwrapped(id).fernet
    from cryptography.fernet import InvalidToken

    try:
        return fernet.decrypt(rest.encode(errors="replace"))
    except InvalidToken:
        raise UnreadableSecret(_ALTERED) from None


def keyed_hash(id: str, text: str) -> str:
    """Unlike a plain hash, it confirms no guess to someone who lacks the key."""
    return salted_hmac("agentflow.keyed_hash", text, _unwrapped(id).key, algorithm="sha256").hexdigest()


@lru_cache(maxsize=4096)
def _slot(id: str, *keys: str | bytes) -> list[_Unwrapped]:
    return []


def _unwrapped(id: str) -> _Unwrapped:
    if not (slot := _slot(id, *setting("KEYS"))):
        slot.append(_fetch(id))
    return slot[0]


def _fetch(id: str) -> _Unwrapped:
    wrapper = master()
    from cryptography.fernet import Fernet, InvalidToken

    try:
        wrapped = DataKey.objects.values_list("wrapped", flat=True).get(pk=UUID(id))
    except (ValueError, DataKey.DoesNotExist):
        raise UnreadableSecret("Its data key is gone: it was erased, or its stored form has been altered.") from None
    try:
        key = wrapper.decrypt(wrapped.encode())
    except InvalidToken:
        raise UnreadableSecret("None of AGENTFLOW['KEYS'] opens the run's data key. Put its key back.") from None
    return _Unwrapped(key, Fernet(key))


secret.Keyring.decrypt = decrypt
