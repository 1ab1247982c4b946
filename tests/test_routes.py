"""Every route of the inbox, the admin and the API, against every kind of person."""

import pytest
from django.db import transaction
from django.test import Client
from django.urls import get_resolver, resolve

from tests.api.helpers import every_row
from tests.inbox.office import SECRET, Office

PEOPLE = ("stranger", "plain", "guest", "assignee", "former", "viewer", "operator")
ROOTS = {"inbox": "/agentflow/inbox/", "admin": "/admin/agentflow/", "api": "/agentflow/api/"}
BODIES = {
    "approve": {"decision": "approve", "id": "{review}"},
    "claim": {"claim": "take"},
    "people": {"people": "pat"},
    "users": {"users": ["pat"]},
    "decision": {"decision": "approve"},
    "start": {"graph": "purchase"},
    "changes": {"changes": {"supplier": "Elm"}},
    "message": {"graph": "purchase", "thread": "listening", "name": "delivered"},
    "cancel": {"action": "cancel", "_selected_action": "{run}", "confirmed": "yes"},
}
# "in" is a redirect to the login. "*" marks a response that shows the run's values, and "!" one that wrote something.
# The guest adds their key to every address. The former assignee is staff, and the present one is not.
TABLE = """
                                                                  stranger plain guest assignee former viewer operator
GET          inbox .                                                    in   200   in    200*   200    200    200
GET          inbox ?tab=decided                                         in   200   in    200    200*   200    200
GET          inbox ?tab=open                                            in   403   in    403    403    403    200*
GET          inbox {review}/                                            in   404   in    200*   200*   404    404
POST:approve inbox {review}/                                            in   404   in    302!   409*   404    404
POST:claim   inbox {review}/                                            in   404   in    302!   409*   404    404
GET          inbox {review}/files/{file}/                               in   404   in    200*   200*   404    404
GET          inbox {review}/reassign/                                   in   404   in    200*   200*   404    200*
POST:people  inbox {review}/reassign/                                   in   404   in    302!   409*   404    302!
GET          inbox together/?id={review}                                in   200   in    200*   200*   200    200
POST:approve inbox together/                                            in   200   in    200*!  200*   200    200
GET          inbox guest/{review}/                                      404  404   200*  404    404    404    404
POST:approve inbox guest/{review}/                                      404  404   302!  404    404    404    404
GET          inbox guest/{review}/files/{file}/                         404  404   200*  404    404    404    404

GET          admin run/                                                 in   in    in    in     403    200*   200*
POST:cancel  admin run/                                                 in   in    in    in     403    200*   302!
GET          admin run/overview/?graph=purchase                         in   in    in    in     403    200    200
GET          admin run/compare/?left={ended}&right={fork}               in   in    in    in     403    200*   200*
GET          admin run/add/?graph=purchase                              in   in    in    in     403    403    200
GET          admin run/{run}/                                           in   in    in    in     302    302    302
GET          admin run/{run}/change/                                    in   in    in    in     403    200*   200*
GET          admin run/{run}/files/{file}/                              in   in    in    in     403    200*   200*
GET          admin run/{run}/edit/                                      in   in    in    in     403    403    200*
GET          admin run/{run}/fork/{checkpoint}/                         in   in    in    in     403    403    200*
GET          admin run/{listening}/send/?name=delivered                 in   in    in    in     403    403    200
POST         admin run/{run}/act/cancel/                                in   in    in    in     403    403    302!
GET          admin run/{erasable}/erase/                                in   in    in    in     403    403    200
POST         admin run/{erasable}/erase/                                in   in    in    in     403    403    302
GET          admin run/{run}/history/                                   in   in    in    in     403    200    200
POST         admin run/{run}/delete/                                    in   in    in    in     403    403    403
GET          admin pendingresponse/                                     in   in    in    in     403    200*   200*
GET          admin pendingresponse/export/                              in   in    in    in     403    200    200
GET          admin pendingresponse/export/?format=csv                   in   in    in    in     403    200*   200*
POST         admin pendingresponse/add/                                 in   in    in    in     403    403    403
GET          admin pendingresponse/{review}/                            in   in    in    in     302    302    302
GET          admin pendingresponse/{review}/change/                     in   in    in    in     403    200*   200*
GET          admin pendingresponse/{review}/history/                    in   in    in    in     403    200*   200*
POST         admin pendingresponse/{review}/delete/                     in   in    in    in     403    403    403
GET          admin tag/                                                 in   in    in    in     403    200    200
POST         admin tag/add/                                             in   in    in    in     403    403    403
GET          admin tag/{tag}/                                           in   in    in    in     302    302    302
GET          admin tag/{tag}/change/                                    in   in    in    in     403    302    302
GET          admin tag/{tag}/history/                                   in   in    in    in     403    200    200
POST         admin tag/{tag}/delete/                                    in   in    in    in     403    403    403
GET          admin notice/                                              in   in    in    in     403    200*   200*
POST         admin notice/add/                                          in   in    in    in     403    403    403
GET          admin notice/{notice}/                                     in   in    in    in     302    302    302
GET          admin notice/{notice}/change/                              in   in    in    in     403    302    302
GET          admin notice/{notice}/history/                             in   in    in    in     403    200    200
POST         admin notice/{notice}/delete/                              in   in    in    in     403    403    403

GET          api   graphs/                                              403  403   403   403    403    200    200
GET          api   graphs/purchase/                                     403  403   403   403    403    200    200
GET          api   health/                                              403  403   403   403    403    200    200
GET          api   tags/                                                403  403   403   403    403    200    200
GET          api   runs/                                                403  403   403   403    403    200*   200*
POST:start   api   runs/                                                403  403   403   403    403    403    201!
GET          api   runs/{run}/                                          403  403   403   403    403    200*   200*
GET          api   runs/{run}/checkpoints/                              403  403   403   403    403    200*   200*
GET          api   runs/{run}/events/                                   403  403   403   403    403    200*   200*
GET          api   runs/{run}/files/{file}/                             403  403   403   403    403    200*   200*
POST         api   runs/{run}/pause/                                    403  403   403   403    403    403    200*!
POST         api   runs/{paused}/resume/                                403  403   403   403    403    403    200*!
POST         api   runs/{failed}/retry/                                 403  403   403   403    403    403    200*!
POST         api   runs/{run}/cancel/                                   403  403   403   403    403    403    200*!
POST         api   runs/{failed}/release/                               403  403   403   403    403    403    200*!
POST:changes api   runs/{run}/edit/                                     403  403   403   403    403    403    200!
POST         api   runs/{erasable}/erase/                               403  403   403   403    403    403    200!
GET          api   checkpoints/{checkpoint}/                            403  403   403   403    403    200*   200*
POST         api   checkpoints/{checkpoint}/fork/                       403  403   403   403    403    403    201*!
POST:message api   messages/                                            403  403   403   403    403    403    200*!
GET          api   pending/                                             403  200   403   200*   200    200    200
GET          api   pending/{review}/                                    403  404   403   200*   200*   404    404
GET          api   pending/{review}/files/{file}/                       403  404   403   200*   200*   404    404
POST         api   pending/{review}/claim/                              403  404   403   200*!  403    404    404
POST         api   pending/{review}/unclaim/                            403  404   403   200*   200*   404    404
POST:decision api  pending/{review}/answer/                             403  404   403   200*!  403    404    404
POST:users   api   pending/{review}/reassign/                           403  403   403   200*!  403    403    200!
"""
ROWS = [line.split() for line in TABLE.splitlines()[2:] if line]


def address(root, path):
    return ROOTS[root] + path.removeprefix(".")


def outcome(client, method, root, url, body):
    client.cookies.pop("messages", None)
    if method == "GET":
        response = client.get(url)
    else:
        response = client.post(url, body, **{"content_type": "application/json"} if root == "api" else {})
    shown = response.getvalue() if response.streaming else response.content
    status = "in" if response.get("Location", "").startswith("/admin/login/") else str(response.status_code)
    return status + "*" * (SECRET.encode() in shown)


@pytest.mark.parametrize("root", ROOTS)
def test_each_person_gets_from_each_route_only_what_the_table_says(db, settings, root):
    office, clients = Office(settings), {name: Client() for name in PEOPLE}
    for name, user in office.people.items():
        clients[name].force_login(user)
    before, found, expected = every_row(), {}, {}
    for verb, _root, path, *cells in (row for row in ROWS if row[1] == root):
        method, _, named = verb.partition(":")
        url = address(root, path).format(**office.ids)
        body = {k: v.format(**office.ids) if isinstance(v, str) else v for k, v in BODIES.get(named, {}).items()}
        for name, cell in zip(PEOPLE, cells, strict=True):
            key = f"{'&' if '?' in url else '?'}key={office.key}" if name == "guest" else ""
            with transaction.atomic():
                got = outcome(clients[name], method, root, url + key, body)
                found[verb, path, name] = got + "!" * (every_row() != before)
                transaction.set_rollback(True)
            expected[verb, path, name] = cell
    wrong = [f"{' '.join(case)}: {got}, not {expected[case]}" for case, got in found.items() if got != expected[case]]
    assert not wrong, "\n".join(wrong)


def routes(resolver, prefix=""):
    for one in resolver.url_patterns:
        route = prefix + str(one.pattern)
        yield from routes(one, route) if hasattr(one, "url_patterns") else [route]


def test_no_route_is_missing_from_the_table():
    class AnyId(dict):
        def __missing__(self, _name):
            return "00000000-0000-0000-0000-000000000000"

    covered = {resolve(address(root, path).partition("?")[0].format_map(AnyId())).route for _, root, path, *_ in ROWS}
    assert covered == {one for one in routes(get_resolver()) if one.startswith(("agentflow/", "admin/agentflow/"))}
