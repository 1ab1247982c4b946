from agentflow import reviews, runs
from tests.bank.models import Ledger
from tests.engine.worker import notice_flows
from tests.support.waiting import wait_until


def told(run):
    return list(Ledger.objects.filter(key=run.thread).order_by("pk").values_list("note", flat=True))


def test_a_worker_tells_of_reviews_and_of_runs_that_end(qcluster):
    qcluster(flows=[notice_flows], agentflow={"NOTIFY": [f"{notice_flows.__name__}.record"]})
    plain, asking = runs.start(notice_flows.plain), runs.start(notice_flows.reminding)
    wait_until(lambda: told(plain) and told(asking))
    reviews.answer(asking.pending.get(), by=None)
    wait_until(lambda: "finished" in told(asking))
    assert told(plain) == ["finished"]
    assert [kind for kind in told(asking) if kind != "reminder"] == ["requested", "finished"]
