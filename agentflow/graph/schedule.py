"""When a scheduled graph's ticks fall. Times are Unix times."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from cronsim import CronSim, CronSimError
from django.conf import settings
from django.utils.timezone import get_default_timezone

from agentflow.errors import InvalidGraph
from agentflow.graph import needs
from agentflow.graph.nodes import START
from agentflow.graph.plan import Plan
from agentflow.graph.policies import seconds

KEY = "scheduled_at"
_SHORTEST = 0.1


@dataclass(frozen=True)
class Rule:
    given: Any
    """A cron expression or a duration."""

    def __str__(self) -> str:
        """Two rules with the same text have the same ticks."""
        if isinstance(self.given, str):
            return f"{' '.join(self.given.split())} ({settings.TIME_ZONE})"
        return f"every {timedelta(milliseconds=self._milliseconds)}"

    @property
    def _milliseconds(self) -> int:
        return round(seconds(self.given, "schedule") * 1000)

    def after(self, unix: float) -> float:
        """The first tick that is later."""
        if not isinstance(self.given, str):
            return (round(unix * 1000) // self._milliseconds + 1) * self._milliseconds / 1000
        ticks = CronSim(self.given, datetime.fromtimestamp(unix, get_default_timezone()))
        # From the second pass of a repeated hour, cronsim offers the ticks of the first.
        return next(tick for tick in map(datetime.timestamp, ticks) if tick > unix)

    def latest(self, first: float, now: float) -> float:
        """The last tick from `first` to `now`. It only looks forwards, since cronsim's reverse skips a lost hour."""
        back = 1
        while now - back > first and self.after(now - back) > now:
            back *= 2
        tick = first if now - back <= first else self.after(now - back)
        while (following := self.after(tick)) <= now:
            tick = following
        return tick


def input_at(plan: Plan, tick: float) -> dict[str, datetime]:
    """On TIME_ZONE's clock, so that its date is the one that the schedule meant."""
    local = datetime.fromtimestamp(tick, get_default_timezone())
    offset = timezone(local.utcoffset() or timedelta()) if settings.USE_TZ else None
    return {KEY: local.replace(tzinfo=offset)} if KEY in plan.codec.keys else {}


def faults(plan: Plan) -> Iterator[str]:
    if plan.schedule is None:
        return
    if fault := _rule_fault(plan.schedule):
        yield f"schedule cannot be {plan.schedule!r:.100}. {fault}"
    key = plan.codec.keys.get(KEY)
    if key and not plan.codec.faults and (key.transient or not _is_datetime(key.schema)):
        yield f"{KEY!r} receives the time of each tick, so its type must be datetime."


def input_faults(plan: Plan) -> Iterator[str]:
    """For a graph that is otherwise valid."""
    for key in plan.codec.stored if plan.schedule is not None else ():
        if key != KEY and (needy := needs.Lack(plan, key).after(START)):
            yield f"A schedule gives no input, but {needy} needs {key!r}. Set it in a step before that one."


def _is_datetime(schema: dict[str, Any]) -> bool:
    return any(one.get("format") == "date-time" for one in schema.get("anyOf", [schema]))


def _rule_fault(given: Any) -> str:
    try:
        if not isinstance(given, str):
            return "" if seconds(given, "schedule") >= _SHORTEST else f"The shortest is {_SHORTEST} seconds."
        if len(given.split()) != 5:
            return "A cron expression has five fields: minute, hour, day of month, month and day of week."
        next(CronSim(given, datetime(2000, 1, 1)))
    except InvalidGraph:
        return "Give a cron expression, or a positive number of seconds or timedelta."
    except (CronSimError, ValueError) as error:
        return f"{error}."
    except StopIteration:
        return "No date fits it."
    return ""
