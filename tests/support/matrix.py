"""Which tests run on which database. A path stands for every test at or below it, and the longest match wins."""

import os
import zlib

from tests.support.databases import given_server_url
from tests.support.pgbouncer import find_pgbouncer
from tests.support.postgres import find_programs

BOTH = ("sqlite", "postgres")

POOLED = ("tests/engine/worker/", "tests/project/test_demo.py", "tests/test_harness.py")
"""All that runs behind PgBouncer."""

DEALT = ("either",)
"""Each test goes to one of the two vendors, by a hash of its name."""

SHORT = {
    "tests/": DEALT,
    "tests/admin/": ("sqlite",),
    "tests/admin/test_limits.py": BOTH,
    "tests/admin/test_lists.py": DEALT,
    "tests/agents/": ("sqlite",),
    "tests/agents/chat/test_stock_clients.py": ("postgres",),
    "tests/agents/wrapped/test_calls.py": DEALT,
    "tests/agents/wrapped/test_on_a_cluster.py": ("postgres",),
    "tests/agents/test_retriever_figures.py": DEALT,
    "tests/agents/test_retriever_guards.py": DEALT,
    "tests/api/test_servers.py": ("postgres",),
    "tests/browser/": ("sqlite",),
    "tests/chaos/": ("postgres",),
    "tests/display/": ("sqlite",),
    "tests/engine/queue/": BOTH,
    "tests/engine/tree/races/": ("postgres",),  # SQLite lets in one writer at a time
    "tests/engine/worker/": ("pgbouncer",),
    "tests/engine/worker/test_crashes.py": ("sqlite", "pgbouncer"),
    "tests/engine/worker/test_limits_on_clusters.py": ("sqlite", "pgbouncer"),
    "tests/engine/worker/test_steps.py": ("sqlite", "pgbouncer"),
    "tests/erasing/test_erasing.py": BOTH,
    "tests/files/test_pruning.py": BOTH,
    "tests/graph/": ("sqlite",),
    "tests/project/test_demo.py": ("pgbouncer",),
    "tests/project/test_troubled_orders.py": ("postgres",),
    "tests/released/": BOTH,
    "tests/released/test_interface.py": ("sqlite",),
    "tests/test_docs.py": ("sqlite",),
    "tests/test_harness.py": ("pgbouncer",),
}
"""Where the short matrix runs a test. Whatever builds SQL of its own, or takes locks, must meet both vendors."""

FULL_ONLY = (
    "tests/agents/chat/test_stock_clients.py::test_a_conversation_with_calls_approvals_drops_and_reloads[gunicorn",
    "tests/chaos/test_chaos.py::test_the_chaos_command_fails_without_the_fence",
    "tests/release/test_install.py::test_a_refund_is_approved_in_the_inbox_and_paid_by_a_worker[git_url]",
    "tests/test_growth.py::test_lists_read_no_more_of_a_long_history[no statistics]",
    "tests/test_growth.py::test_each_undo_reads_no_more_in_a_long_run[fresh statistics]",
)
"""Each is slow, and repeats a test that the short matrix keeps with one thing changed."""

SLOW = (
    "tests/release/",
    "tests/chaos/",
    "tests/browser/",
    "tests/agents/chat/test_stock_clients.py",
    "tests/agents/wrapped/test_on_a_cluster.py",
    "tests/project/test_demo.py",
    "tests/project/test_troubled_orders.py",
    "tests/engine/test_random_graphs.py",
    "tests/api/test_openapi.py",
    "tests/engine/worker/",
    "tests/engine/tree/races/",
    "tests/agents/test_over_http.py",
    "tests/released/",
    "tests/api/test_servers.py",
    "tests/test_growth.py",
    "tests/engine/test_random_undo.py",
)
"""These start first, in this order, so that no core is left alone with one at the end."""


def rounds(full, short=None):
    """How often to repeat a seeded or racing test. Unless told, the short matrix does so a third as often."""
    return (short or -(-full // 3)) if os.environ.get("TEST_SHORT") else full


def installed_setups():
    if not (given_server_url() or find_programs()):
        return {"sqlite"}
    return {*BOTH, "pgbouncer"} if find_pgbouncer() else {*BOTH}


def full_setups(test, marks):
    """Every value of TEST_DB under which this test can run. `test` is its node id."""
    setups = {"sqlite"} if "sqlite" in marks else {"postgres"} if "postgres" in marks else {*BOTH}
    if "postgres" in setups and test.startswith(POOLED) and "direct" not in marks:
        setups.add("pgbouncer")
    return setups


def short_setups(test, marks, installed):
    """Those of `full_setups` that the short matrix keeps. A test whose database is missing moves to another."""
    if test.startswith(FULL_ONLY):
        return set()
    possible = full_setups(test, marks) & installed
    wanted = set(SHORT[max((path for path in SHORT if test.startswith(path)), key=len, default="tests/")])
    if wanted == {*DEALT}:
        wanted = {BOTH[zlib.crc32(test.encode()) % 2]}
    if "pgbouncer" in wanted - possible:
        wanted.add("postgres")
    return wanted & possible or possible


def rank(test):
    return next((place for place, path in enumerate(SLOW) if test.startswith(path)), len(SLOW))
