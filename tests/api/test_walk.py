"""docs/how-to/http.md, run against the demo with real workers."""

import os
import re
import shutil
import subprocess

import pytest

from project.content import demo
from tests.api.servers import Server
from tests.conftest import missing
from tests.support.factories import PASSWORD, SuperuserFactory
from tests.support.processes import ROOT


@pytest.mark.sqlite
def test_the_curl_walk_prints_what_the_page_says(qcluster, database_url):
    for program in ("bash", "curl", "jq"):
        if not shutil.which(program):
            missing(program)
    page = (ROOT / "docs/how-to/http.md").read_text()
    script, printed = ("".join(re.findall(rf"^```{kind}\n(.*?)^```", page, re.M | re.S)) for kind in ("bash", "text"))
    demo.seed(SuperuserFactory(username="alice", groups=["managers"]))
    with Server("gunicorn", database_url, settings="tests.settings") as server:
        qcluster()
        env = {**os.environ, "API": server.api, "LOGIN": f"alice:{PASSWORD}"}
        done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=env, capture_output=True, text=True)
    assert (done.stderr, done.returncode) == ("", 0)
    assert printed and done.stdout == printed
