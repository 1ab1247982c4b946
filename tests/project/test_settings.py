import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command

from project.database import database_from_url


def test_a_postgresql_url_keeps_its_escaped_password_and_its_options():
    database = database_from_url("postgres://ada:p%40ss@db.example:6432/shop?sslmode=require")
    found = [database[key] for key in ("USER", "PASSWORD", "HOST", "PORT", "NAME", "OPTIONS")]
    assert found == ["ada", "p@ss", "db.example", "6432", "shop", {"sslmode": "require"}]


def test_another_kind_of_url_is_refused_without_showing_its_password():
    with pytest.raises(ImproperlyConfigured, match="postgresql://") as refused:
        database_from_url("mysql://ada:secret@db.example/shop")
    assert "secret" not in str(refused.value)


def test_the_schema_of_the_api_is_served(admin_client):
    paths = admin_client.get("/schema/", {"format": "json"}).json()["paths"]
    assert "/agentflow/api/runs/" in paths


def test_no_migration_is_missing(db):
    call_command("makemigrations", "--check", "--dry-run", verbosity=0)  # exits if one is
