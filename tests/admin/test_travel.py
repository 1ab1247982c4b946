import pytest

from agentflow import Retry, reviews, runs, testing
from agentflow.models import Checkpoint, Run
from tests.admin.flows import RUNS, looping, mapping, one_step, page_of, routing
from tests.bank.models import Ledger
from tests.inbox.flows import Refund, ask, refunds
from tests.inbox.reading import Page, read, typed
from tests.support.factories import StaffFactory


def fork_url(run, checkpoint):
    return f"{RUNS}{run.pk}/fork/{checkpoint.pk}/"


def preview(client, url, values=None, **others):
    return Page(client.post(url, typed(read(client, url), values, **others)))


def confirm(client, url, page, values=None):
    return client.post(url, typed(page, values, confirm=page.button("confirm")))


@pytest.fixture
def waiting(operator):
    return runs.invoke(refunds(), {"amount": 750})


def test_a_preview_shows_the_changes_the_next_step_and_the_repeats_and_writes_nothing(client, waiting):
    before = Checkpoint.objects.count()
    page = preview(client, fork_url(waiting, waiting.history()[0]), {"amount": "700"})
    assert "Amount 750 700 Next step draft Effects that will happen again draft: has run once (fork a) " in page.text(
        "af-preview"
    )
    assert "The original will be cancelled." in page.text("af-preview")
    assert (Run.objects.get().status, Checkpoint.objects.count()) == ("waiting", before)


def test_confirming_forks_once_and_cancels_the_original(client, waiting):
    url = fork_url(waiting, waiting.history()[0])
    page = preview(client, url, {"amount": "700"})
    response = confirm(client, url, page)
    confirm(client, url, page)
    original, forked = Run.objects.order_by("pk")
    assert response.url == page_of(forked)
    assert (original.status, forked.state) == ("cancelled", {"amount": 700})


def test_a_payment_made_after_the_preview_stops_the_fork_and_is_listed(client, operator, waiting):
    url = fork_url(waiting, waiting.head)
    page = preview(client, url)
    assert not page.has("af-repeats")
    reviews.answer(waiting.pending.get(), by=operator)
    testing.drain()
    again = Page(confirm(client, url, page))
    assert "nothing was done" in again.text()
    assert again.text("af-repeats").startswith("pay: ")
    assert (Run.objects.count(), Ledger.objects.count()) == (1, 1)


def test_a_value_changed_after_the_preview_is_previewed_again(client, waiting):
    url = fork_url(waiting, waiting.head)
    again = Page(confirm(client, url, preview(client, url, {"amount": "700"}), {"amount": "7000"}))
    assert "Amount 750 7,000" in again.text("af-preview")
    assert Run.objects.count() == 1


def test_cancelling_the_original_needs_the_permission_to_cancel(client, waiting):
    client.force_login(StaffFactory(permissions=["view_run", "fork_run"]))
    url = fork_url(waiting, waiting.head)
    page = preview(client, url, cancel="on")
    assert "The original goes on too" in page.text("af-preview")
    client.post(url, typed(page, cancel="on", confirm=page.button("confirm")))
    assert sorted(Run.objects.values_list("status", flat=True)) == ["queued", "waiting"]


def test_steps_that_a_new_route_avoids_are_not_listed_as_repeats(client, operator):
    run = runs.invoke(routing(), {"size": 1})
    page = preview(client, fork_url(run, run.history()[1]), {"size": "500"})
    assert (page.text("af-next"), page.has("af-repeats")) == ("large", False)


def test_a_routers_error_is_a_message(client, operator):
    run = runs.invoke(routing(), {"size": 1})
    assert "ZeroDivisionError" in preview(client, fork_url(run, run.history()[1]), {"size": "0"}).text()


def test_a_change_behind_an_approval_is_refused_with_the_way_out(client, operator):
    pending = ask(Refund, {"amount": 750}, show=["amount"])
    done = runs.advance(reviews.answer(pending, by=operator).run)
    assert "Fork from before that review" in preview(client, fork_url(done, done.head), {"amount": "1"}).text()


def test_a_fork_inside_a_branch_goes_on_into_the_parent(client, operator):
    run = runs.invoke(mapping(), {"items": [1, 2]})
    url = fork_url(run, Checkpoint.objects.filter(node="weigh", run__parent__position=0).get())
    page = preview(client, url, {"size": "99"})
    assert "Size 10 99 Next step each/ship" in page.text("af-preview")
    assert "report" in page.text("af-repeats")
    forked = confirm(client, url, page).url
    testing.drain()
    assert "Done 99 20" in read(client, forked).text("af-state")
    assert read(client, forked).text("af-timeline").count("ship in each") == 2


def test_an_edit_asks_again_and_a_stale_form_sets_nothing_back(client, waiting):
    url = f"{RUNS}{waiting.pk}/edit/"
    stale = read(client, url)
    runs.edit(waiting, {"amount": 5})
    page = Page(client.post(url, typed(stale, {"reply": "Sorry."})))
    assert "Amount" not in page.text("af-preview")
    confirm(client, url, page)
    testing.drain()
    assert waiting.pending.get().values == {"amount": 5, "reply": "Sorry."}


def test_a_failed_run_is_edited_past_its_step(client, operator):
    run = runs.invoke(one_step(lambda size: 1 / size), {"size": 0})
    url = f"{RUNS}{run.pk}/edit/"
    confirm(client, url, preview(client, url, goto="__end__"))
    assert runs.advance(runs.retry(run)).status == "completed"


def test_two_forks_are_compared_side_by_side(client, waiting):
    forked = runs.advance(runs.fork(waiting.history()[0], {"amount": 700}))
    page = read(client, f"{RUNS}compare/", left=waiting.pk, right=forked.pk)
    assert "Amount 750 700 Reply We are refunding 750 to you. We are refunding 700 to you." in page.text("af-different")


@pytest.mark.parametrize("options", [{}, {"retry": Retry(2, delay=600)}], ids=["failed", "backing off"])
def test_a_step_that_raised_may_have_taken_effect(client, operator, options):
    def pay():
        raise ConnectionError

    run = runs.invoke(one_step(pay, atomic=False, **options))
    page = preview(client, fork_url(run, run.head))
    assert page.text("af-repeats").startswith("work: was attempted")
    assert "None." not in page.text("af-preview")


def test_a_running_step_may_have_taken_effect_though_the_fork_cancels_it(client, operator):
    run = runs.start(one_step(lambda: None))
    url = fork_url(run, run.head)
    assert not preview(client, url).has("af-repeats")
    Run.objects.update(status="running", leased=True)
    page = preview(client, url)
    assert page.text("af-repeats").startswith("work: was attempted")
    assert "The original will be cancelled." in page.text("af-preview")
    runs.cancel(run)
    assert preview(client, url).text("af-repeats").startswith("work: was attempted")


def test_an_edit_that_turns_a_route_back_lists_the_repeats(client, operator):
    run = runs.invoke(looping(), {"size": 1}, pause_after=["turn"])
    page = preview(client, f"{RUNS}{run.pk}/edit/", {"size": "2"})
    assert page.text("af-repeats").startswith("turn: ")
