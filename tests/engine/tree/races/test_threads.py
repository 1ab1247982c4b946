"""Starts that reach one thread, or use one idempotency key, at the same moment."""

from functools import partial

from agentflow import Conflict, ThreadBusy, runs
from agentflow.models import Run, Tag
from agentflow.testing import drain
from tests.engine.tree.races import flows
from tests.engine.tree.races.racing import ROUNDS, race, refusals, winners
from tests.engine.worker.probe import written


def four_starts(**options):
    return race(*[partial(runs.start, flows.plain, **options)] * 4)


def tags(thread):
    return list(Tag.objects.filter(thread=thread).order_by("version").values_list("version", "outcome"))


def test_reject_lets_one_start_and_names_it_to_the_others():
    for thread in map(str, ROUNDS):
        outcomes = four_starts(thread=thread)

        assert winners(outcomes) == [Run.objects.get(thread=thread)]
        assert [(type(busy), busy.run) for busy in refusals(outcomes)] == [(ThreadBusy, *winners(outcomes))] * 3


def test_join_gives_everyone_the_same_run():
    for thread in map(str, ROUNDS):
        assert four_starts(thread=thread, if_busy="join") == [Run.objects.get(thread=thread)] * 4


def test_enqueue_runs_them_all_one_after_another():
    for thread in map(str, ROUNDS):
        started = four_starts(thread=thread, if_busy="enqueue")
        race(drain, drain)

        assert tags(thread) == [(version, "completed") for version in (1, 2, 3, 4)]
        order = [tag.run for tag in Tag.objects.filter(thread=thread).order_by("version")]
        assert set(order) == set(started)
        times = [checkpoint.created_at for run in order for checkpoint in run.history()]
        assert times == sorted(times)


def test_a_run_enqueued_as_the_holder_ends_is_not_left_in_line():
    for thread in map(str, ROUNDS):
        holder = runs.start(flows.plain, thread=thread)

        race(
            partial(runs.advance, holder),
            partial(runs.start, flows.plain, thread=thread, if_busy="enqueue"),
            jitter=0.015,
        )
        drain()

        assert tags(thread) == [(1, "completed"), (2, "completed")]


def test_replace_leaves_one_run_standing():
    for thread in map(str, ROUNDS):
        started = four_starts(thread=thread, if_busy="replace")
        drain()

        assert len(set(winners(started))) == 4
        assert tags(thread) == [(1, "cancelled"), (2, "cancelled"), (3, "cancelled"), (4, "completed")]
        assert written(started[0]) == ["first", "second"]


def test_replace_as_the_holder_ends_tags_each_run_once():
    for thread in map(str, ROUNDS):
        holder = runs.start(flows.plain, thread=thread)

        race(
            partial(runs.advance, holder),
            partial(runs.start, flows.plain, thread=thread, if_busy="replace"),
            jitter=0.015,
        )
        drain()

        holder.refresh_from_db()
        assert tags(thread) == [(1, holder.status), (2, "completed")]
        assert written(holder).count("second") == (2 if holder.status == "completed" else 1)


def test_one_idempotency_key_starts_one_run():
    for number in ROUNDS:
        started = four_starts(idempotency_key=f"key {number}")

        assert started == [started[0]] * 4
        assert Run.objects.count() == number + 1


def test_one_idempotency_key_on_a_thread_is_not_refused_as_busy():
    for thread in map(str, ROUNDS):
        assert four_starts(thread=thread, idempotency_key=thread) == [Run.objects.get(thread=thread)] * 4


def test_one_idempotency_key_with_two_inputs_starts_one_and_refuses_the_other():
    for number in ROUNDS:
        start = partial(runs.start, flows.plain, idempotency_key=f"key {number}")

        outcomes = race(partial(start, {"amount": 1}), partial(start, {"amount": 2}))

        assert [type(refusal) for refusal in refusals(outcomes)] == [Conflict]
        assert Run.objects.count() == number + 1
