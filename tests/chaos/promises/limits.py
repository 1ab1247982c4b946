"""The promises about limits. Rates and concurrencies are judged by the gateway's ledger."""

from collections import defaultdict
from math import inf

from agentflow.models import Run
from tests.chaos.hooks import LEASE
from tests.chaos.later_flows import GATEWAY, PAYEE

_LIMITS = {limit.name: limit for limit in (GATEWAY, PAYEE)}


def protected_until(call, silences, *, at_least=LEASE / 10):
    """Until when its attempt surely had a lease: to the call's end, unless a fault kept its worker from renewing it.

    A lease is renewed each third of its length, so half of it outlasts the start of a silence. An attempt starts
    only with a tenth of its place's lease left.
    """
    began, ended = call.start[0], call.ended or inf
    silent = [one.start for one in silences if one.of in (None, call.cluster, call.pid) and one.end + LEASE > began]
    return min(ended, max(min(silent, default=inf) + LEASE / 2, began + at_least))


def _by_key(trial):
    found = defaultdict(list)
    for call in trial.site.gateway.calls:
        for name, key in (call.limits or {}).items():
            found[name, key].append(call)
    return [(_LIMITS[name], key, calls) for (name, key), calls in found.items()]


def _starts_in_a_period(trial):
    """For each call, how many attempts surely started in the period that began just before its own did."""
    for limit, key, calls in _by_key(trial):
        starts = sorted(call.start for call in calls)
        for number, (since, _) in enumerate(starts):
            near = starts[number : number + 10 * limit.rate]
            yield limit, key, since, sum(latest < since + limit.per for _, latest in near)


def _calls_at_once(trial):
    for limit, key, calls in _by_key(trial):
        going = []
        for call in calls:
            if (until := protected_until(call, trial.faults.silences)) > call.arrived:
                going = [*(end for end in going if end > call.arrived), until]
                yield limit, key, call.arrived, len(going)


def no_rate_is_passed(trial):
    for limit, key, since, count in _starts_in_a_period(trial):
        if count > limit.rate:
            yield f"{count} attempts started under {limit.name} {key!r} within {limit.per} s of {since:.3f}"


def no_concurrency_is_passed(trial):
    for limit, key, at, count in _calls_at_once(trial):
        if count > limit.concurrency:
            yield f"{count} calls were under way in {limit.name} {key!r} at {at:.3f}"


def lines_count_their_places(trial):
    """A count that drifted upwards would pass no limit, and quietly shrink it."""
    for line in trial.watch.miscounted.values():
        yield f"{line} counted {line.used} used and {line.called} called, and had {line.places or 0} places"


def priority_goes_first(trial):
    for waiter, called in trial.watch.passed_over:
        yield f"{called} was called before {waiter}"
    families = defaultdict(set)
    for graph, thread, *terms in Run.objects.values_list("root__graph", "root__thread", "priority", "lane"):
        families[graph, thread].add(tuple(terms))
    for family, terms in families.items():
        if len(terms) > 1:
            yield f"the children and forks of {family} have the priorities and lanes {terms}"


def lanes_take_turns(trial):
    for waiter, called in trial.watch.starved:
        yield f"the lane of {called} was called twice, and not that of {waiter}"


def figures(trial):
    limited = [call for call in trial.site.gateway.calls if call.limits]
    return {
        "calls": len(limited),
        "times that a rate was full": sum(n == limit.rate for limit, *_, n in _starts_in_a_period(trial)),
        "times that a shared concurrency was full": sum(
            n == one.concurrency > 1 for one, *_, n in _calls_at_once(trial)
        ),
        "calls that may have lost their place": sum(
            protected_until(call, trial.faults.silences) < (call.ended or inf) for call in limited
        ),
    }
