from agentflow import reviews
from tests.inbox.reading import Page, read, typed
from tests.inbox.test_review import question, url

INBOX = "/agentflow/inbox/"


def test_a_claim_sent_twice_is_held_and_letting_go_twice_frees_it(client, manager, colleague):
    pending = question()
    page = read(client, url(pending))
    for _ in range(2):
        held = Page(client.post(url(pending), typed(page, claim=page.button("claim")), follow=True))
        assert "You have claimed this." in held.text()
    assert "Claimed by you" in read(client, INBOX).text()
    assert not reviews.waiting_for(colleague)
    for _ in range(2):
        freed = Page(client.post(url(pending), typed(held, claim=held.button("claim")), follow=True))
        assert freed.button("claim") == "take"
    assert list(reviews.waiting_for(colleague)) == [pending]
    assert not pending.decisions.exists()


def test_claiming_keeps_what_was_typed_in_the_form(client, manager):
    pending = question()
    page = Page(
        client.post(url(pending), typed(read(client, url(pending)), {"amount": "70"}, comment="Hm", claim="take"))
    )
    assert "You have claimed this." in page.text()
    assert (page.fields["value-amount"], page.fields["comment"]) == ("70", "Hm")


def test_a_lost_race_names_the_holder_and_keeps_what_was_typed(client, manager, colleague):
    pending = question()
    stale = read(client, url(pending))
    reviews.claim(pending, by=colleague)
    for button, refusal in [
        ({"claim": "take"}, "You could not claim this."),
        ({"claim": "drop"}, "You had no claim to let go of."),
        ({"decision": "approve"}, "Your answer was not recorded."),
    ]:
        response = client.post(url(pending), typed(stale, {"amount": "700"}, comment="Fine", **button))
        assert response.status_code == 409
        assert f"{refusal} carl has claimed this." in Page(response).text()
        assert "What you typed Amount 700 Comment Fine" in Page(response).text()
    pending.refresh_from_db()
    assert (pending.claimed_by, pending.decisions.count()) == (colleague, 0)
    assert "Waiting for me 0" in read(client, INBOX).text()


def test_a_review_put_to_me_alone_offers_no_claim(client, manager):
    page = read(client, url(question(assign=lambda: manager)))
    assert "claim" not in [button.get("name") for button in page.all("button")]


def test_an_answer_sent_from_a_second_tab_says_that_the_first_stands(client, manager):
    for name, values, quorum in [("plain", {}, 1), ("seconded", {}, 2), ("asked_again", {"amount": "5"}, 2)]:
        pending = question(name=name, quorum=quorum)
        sent = typed(read(client, url(pending)), values, decision="approve")
        client.post(url(pending), sent)
        text = Page(client.post(url(pending), sent | {"drawn": "in another tab"})).text()
        assert "You chose “Approve” on" in text
        assert "not recorded" not in text
        assert sum(asked.decisions.count() for asked in pending.run.responses.all()) == 1
