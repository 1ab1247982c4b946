"""Most checks read most runs' states, so each is loaded once."""

from functools import cache


@cache
def state_of(run):
    return run.state
