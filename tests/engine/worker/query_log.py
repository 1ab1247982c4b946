"""Loaded as a flows module, it makes a cluster write each query that its workers send to the file in QUERY_LOG."""

import json
import os

from django.db.backends.signals import connection_created
from django.dispatch import receiver


def log(execute, sql, params, many, context):
    if os.path.exists(path := os.environ["QUERY_LOG"]):
        with open(path, "a") as file:
            file.write(json.dumps([sql, params], default=str) + "\n")
    return execute(sql, params, many, context)


@receiver(connection_created)
def watch(connection, **_):
    if log not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, log)
