"""Copies tables to and from JSON, in a form that suits both vendors. No model code of agentflow's takes part."""

from django.apps import apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader

HOSTS = ("auth.Group", "auth.User", "auth.User_groups", "bank.Account", "bank.Ledger", "django_q.OrmQ")


def newest_migration():
    [(_, name)] = MigrationLoader(connection).graph.leaf_nodes("agentflow")
    return name


def _models(migration):
    """By table: the host's models, and agentflow's as that migration left them."""
    then = MigrationLoader(connection).project_state(("agentflow", migration)).apps
    ours = then.get_app_config("agentflow").get_models(include_auto_created=True)
    return {model._meta.db_table: model for model in (*map(apps.get_model, HOSTS), *ours)}


def dump():
    """By table: the names of its columns, and then its rows."""
    tables = {}
    for table, model in _models(newest_migration()).items():
        fields = model._meta.concrete_fields
        found = model._base_manager.order_by("pk").values_list(*(field.attname for field in fields))
        tables[table] = [[field.column for field in fields], *found]
    return tables


def load(migration, tables):
    """Takes an empty database to that migration of agentflow's, and fills it."""
    for app in ("auth", "admin", "sessions", "django_q"):
        call_command("migrate", app, verbosity=0)
    call_command("migrate", "bank", run_syncdb=True, verbosity=0)
    call_command("migrate", "agentflow", migration, verbosity=0)
    models, quote = _models(migration), connection.ops.quote_name
    with transaction.atomic(), connection.cursor() as cursor:
        for table, (columns, *rows) in tables.items():
            fields = {field.column: field for field in models[table]._meta.concrete_fields}
            sql = f"INSERT INTO {table} ({', '.join(map(quote, columns))}) VALUES ({', '.join(['%s'] * len(columns))})"
            for row in rows:
                cursor.execute(
                    sql, [_stored(fields[column], value) for column, value in zip(columns, row, strict=True)]
                )
        for statement in connection.ops.sequence_reset_sql(no_style(), models.values()):
            cursor.execute(statement)


def _stored(field, value):
    return None if value is None else field.get_db_prep_save(field.to_python(value), connection)
