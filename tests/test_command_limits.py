"""Priorities, lanes and limits in `manage.py agentflow`."""

import json
import re

from agentflow import Limit
from tests.support.kit import flow, node
from tests.test_command import command, refusal


def test_start_takes_a_priority_and_a_lane_which_show_prints(db, capsys):
    flow("a")
    run = command("start", "flow", "--priority", "-5", "--lane", "acme").strip()
    assert re.search(r"Priority +-5\nLane +acme\n", command("show", run))
    assert "from -100 to 100" in refusal(capsys, "start", "flow", "--priority", "101")[1]


def test_only_a_limited_step_names_its_limits_in_the_export():
    flow("free", node("limited", limits=[Limit("gateway", rate=1)]))
    _, free, limited, _ = json.loads(command("graph", "flow", "--format", "json"))["nodes"]
    assert ("limits" in free["data"], limited["data"]["limits"]) == (False, ["gateway"])
