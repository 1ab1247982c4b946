import base64
import operator
from typing import Annotated

from django.db import connection

from agentflow import Answer, Secret, append
from tests.support.kit import state_of

OLD, NEW = (base64.urlsafe_b64encode(letter * 32).decode() for letter in (b"o", b"n"))
MARKER = "ZQXMARK"
IBAN, OTHER = f"{MARKER}-1", f"{MARKER}-2"

Private = state_of(
    iban=Secret[str],
    ibans=Secret[list[str]],
    seen=Annotated[Secret[list[str]], append],
    joined=Secret[Annotated[str, operator.add]],
    answer=Answer,
    n=int,
)


def dump():
    """Every row of every table, the broker's among them."""
    with connection.cursor() as cursor:
        rows = {}
        for table in connection.introspection.table_names():
            cursor.execute(f'SELECT * FROM "{table}"')
            rows[table] = repr(cursor.fetchall())
    return rows


def tables_with(text=MARKER):
    return [table for table, rows in dump().items() if text in rows]
