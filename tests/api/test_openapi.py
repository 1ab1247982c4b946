import subprocess
import sys
from os import environ

import pytest
import schemathesis
from django.core.management import call_command
from drf_spectacular.drainage import reset_generator_stats
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from agentflow import runs
from tests.api import flows
from tests.api.helpers import waiting_payment
from tests.api.servers import Server
from tests.files import flows as file_flows
from tests.support.cluster import django_env
from tests.support.factories import PASSWORD, SuperuserFactory
from tests.support.matrix import rounds
from tests.support.processes import ROOT

EXAMPLES = int(environ.get("API_FUZZ_EXAMPLES", rounds(12)))
"""For each operation."""
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.mark.sqlite
def test_the_schema_is_valid_and_has_no_warnings(tmp_path):
    reset_generator_stats()
    call_command("spectacular", "--validate", "--fail-on-warn", "--format", "openapi-json", "--file", tmp_path / "s")
    components = schemathesis.openapi.from_path(tmp_path / "s").raw_schema["components"]["schemas"]
    assert components and all(name.startswith("Agentflow") for name in components)


@pytest.mark.sqlite
def test_the_api_works_without_the_extra(database_url):
    code = (
        "import sys; sys.modules['drf_spectacular'] = None; import django; django.setup();"
        "from django.test import Client;"
        "print(Client(SERVER_NAME='localhost').get('/agentflow/api/runs/').json()['code'])"
    )
    env = {**environ, **django_env(database_url)}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.stdout == "not_authenticated\n", done.stderr


def good_request(operation):
    """A path and a body with which the operation succeeds, on rows of its own."""
    verb = operation.path.split("/")[-2]
    if verb == "{file}":
        run = runs.invoke(file_flows.purchase, file_flows.order())
        row = run.pending.get() if "/pending/" in operation.path else run
        return {"id": str(row.pk), "file": run.state["quote"]._id}, {}
    if verb == "messages":
        return {}, {"graph": "api_listening", "thread": runs.invoke(flows.listening).thread, "name": "news"}
    if verb in ("retry", "release"):
        run = runs.invoke(flows.fragile)
    elif verb == "erase":
        run = runs.cancel(waiting_payment())
    elif verb == "resume":
        run = runs.invoke(flows.nested)
    else:
        run = waiting_payment() if operation.method == "post" else runs.invoke(flows.odd)
    row = (
        run.pending.get().pk
        if "/pending/" in operation.path
        else run.head_id
        if "api/checkpoints/" in operation.path
        else run.pk
    )
    path = {
        name: value for name, value in {"id": str(row), "name": run.graph}.items() if f"{{{name}}}" in operation.path
    }
    bodies = {"runs": {"graph": "api_payment"}, "answer": {"decision": "approve"}, "reassign": {"groups": ["managers"]}}
    return path, bodies.get(verb, {}) if operation.method == "post" else {}


def test_schemathesis_finds_no_server_error_and_no_mismatch(transactional_db, database_url, settings, tmp_path):
    settings.MEDIA_ROOT = str(tmp_path)
    host = {"flows": [flows, file_flows], "overrides": {"MEDIA_ROOT": str(tmp_path)}}
    auth = (SuperuserFactory(groups=["managers"]).username, PASSWORD)
    with Server("gunicorn", database_url, settings="tests.settings", **host) as server:
        schema = schemathesis.openapi.from_url(f"{server.url}/schema/", timeout=60)
        operations = [found.ok() for found in schema.get_all_operations() if "/agentflow/" in found.ok().path]
        assert len(operations) == 27
        for operation in operations:
            path, body = good_request(operation)
            case = operation.Case(
                path_parameters=path, **({"body": body, "media_type": "application/json"} if body else {})
            )
            assert case.call_and_validate(auth=auth, checks=CHECKS).status_code < 300, operation.label
            fuzz(operation, auth)


def fuzz(operation, auth):
    path, body = good_request(operation)
    modes = schemathesis.GenerationMode if operation.body or operation.query or path else []
    cases = st.one_of(operation.as_strategy(), *(operation.as_strategy(mode) for mode in modes))

    @seed(2026)
    @settings(
        max_examples=EXAMPLES, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(case=cases, aim=st.sampled_from([True, True, True, False]))
    def check(case, aim):
        if aim:  # a random id or graph would only ever find the first refusal
            case.path_parameters = path
            if isinstance(case.body, dict):
                case.body = {**case.body, **body}
        case.call_and_validate(auth=auth, checks=CHECKS)

    check()
