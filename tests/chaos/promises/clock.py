"""The promises about schedules and later starts. All processes share this machine's clock."""

from collections import defaultdict
from itertools import pairwise

from agentflow.models import Checkpoint, Run
from agentflow.models.schedule import Schedule
from tests.chaos.later_flows import TICK, clock
from tests.chaos.promises.states import state_of


def recorded_ticks():
    return {tick.at: tick for schedule in Schedule.objects.filter(pk=clock.name) for tick in schedule._ticks}


def _runs_by_tick():
    found = defaultdict(list)
    for run in Run.objects.filter(graph=clock.name):
        found[state_of(run)["scheduled_at"].timestamp()].append(run)
    return found


def nothing_starts_early(trial):
    steps = Checkpoint.objects.filter(root__in=trial.traffic.put_off, kind="step").values_list("root", "created_at")
    acts = [*((str(run), at.timestamp()) for run, at in steps)]
    acts += [(call.run, call.arrived) for call in trial.site.gateway.calls]
    earliest = {str(run): at for run, at in trial.traffic.put_off.items()}
    for run, at in acts:
        if at < earliest.get(run, 0):
            yield f"run {run} acted {earliest[run] - at:.3f} s before its time"
    for tick, (run, *_) in _runs_by_tick().items():
        if run.created_at.timestamp() < tick:
            yield f"run {run.pk} was started before its tick"


def a_tick_starts_one_run(trial):
    """Exactly the ticks that are recorded as started have a run."""
    found, ticks = _runs_by_tick(), recorded_ticks()
    recorded = {at: [tick.run] for at, tick in ticks.items() if tick.outcome == "started"}
    for at in found.keys() | recorded.keys():
        if (made := [str(run.pk) for run in found[at]]) != recorded.get(at):
            yield f"the tick at {at} started {made}, and is recorded as {ticks.get(at)}"


def no_tick_is_lost(trial):
    """Each was started, skipped or missed on the record, and the schedule goes on after the last fault."""
    ticks = [tick for _, tick in sorted(recorded_ticks().items())]
    for tick, following in pairwise(ticks):
        if tick.outcome == "failed" or (tick.outcome != "missed" and following.at != tick.at + TICK):
            yield f"{tick} is followed by {following}"
    if not ticks or ticks[-1].at < trial.calm_since:
        yield "no tick came after the last fault"
