"""Real workers, which die."""

from agentflow import reviews, runs
from tests.agents.openai_server import stream
from tests.agents.wrapped import worker_flows
from tests.bank.models import Ledger
from tests.support.factories import AccountFactory, StaffFactory
from tests.support.waiting import wait_for_status


def test_killed_at_every_call_it_repeats_no_write_and_waits_a_restart_for_a_manager(server, qcluster, tmp_path):
    server.replies = [
        stream(("waive_fee", {"amount": 2}), ("refund", {"amount": 20})),
        stream(("final_result", {"advice": "We refunded $15."})),
    ]
    cluster = qcluster(flows=[worker_flows], agentflow={"LEASE": 1}, env={"DEATHS": str(tmp_path)})
    run = runs.start(worker_flows.bank, {"prompt": "It came late.", "account": AccountFactory(name="Ada")})
    pending = wait_for_status(run, "waiting").pending.get()
    assert (pending.title, Ledger.objects.count()) == ("Refund $20?", 1)
    cluster.restart()
    reviews.answer(pending, "approve", changes={"amount": 15}, by=StaffFactory(groups=["managers"]))
    assert wait_for_status(run, "completed").state["answer"] == worker_flows.Outcome(advice="We refunded $15.")
    assert list(Ledger.objects.order_by("pk").values_list("note", "amount")) == [("fee", 2), ("refund", 15)]
    assert sorted(death.name.split()[0] for death in tmp_path.iterdir()) == ["model", "model", "tool", "tool"]
    assert [request["messages"][0]["content"] for request in server.requests] == ["The customer is Ada."] * 2
