"""The largest file goes up to a real server and comes down again, and the server never holds it whole."""

import hashlib
import json
import re
from pathlib import Path

import httpx
import pytest

from agentflow.conf import DEFAULTS
from tests.api.servers import Server
from tests.files import flows
from tests.support.factories import PASSWORD, SuperuserFactory

SIZE = DEFAULTS["MAX_FILE_BYTES"]


def peak(pid):
    """The most memory that a process and its children have had, in bytes."""
    own = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    return own + sum(map(peak, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="It reads Linux's figures.")
@pytest.mark.parametrize("name", ["gunicorn", "uvicorn"])
def test_the_largest_file_is_never_in_memory_whole(name, transactional_db, database_url, settings, tmp_path):
    auth, path = (SuperuserFactory().username, PASSWORD), tmp_path / "large.bin"
    body = json.dumps({"graph": "files_purchase", "input": {"quote": {"upload": "scan"}}})
    host = {"settings": "tests.settings", "flows": [flows], "overrides": {"STORAGES": settings.STORAGES}}
    with Server(name, database_url, **host) as server, httpx.Client(auth=auth, timeout=120, trust_env=False) as client:

        def there_and_back(size):
            with path.open("wb") as file:
                file.truncate(size)
            with path.open("rb") as file:
                run = client.post(f"{server.api}/runs/", data={"json": body}, files={"scan": file}).json()
            up, quote, digest = peak(server.pid), run["state"]["quote"], hashlib.sha256()
            with client.stream("GET", f"{server.api}/runs/{run['id']}/files/{quote['id']}/") as response:
                for chunk in response.iter_bytes():
                    digest.update(chunk)
            assert (quote["size"], quote["sha256"]) == (size, digest.hexdigest())
            return up, peak(server.pid)

        _, before = there_and_back(1)
        up, down = there_and_back(SIZE)
    print(
        f"{name}: the peak rose by {(up - before) / 2**20:.1f} MiB going up, and {(down - up) / 2**20:.1f} coming down"
    )
    assert down - before < SIZE / 3
