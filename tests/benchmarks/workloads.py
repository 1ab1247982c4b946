"""The sizes, clocks and checks that all contenders share."""

import multiprocessing
import random
import time
from functools import cache
from itertools import pairwise
from statistics import median
from time import monotonic as now  # system-wide on Linux, so comparable between processes

STEPS = 200
RUNS, RUN_STEPS, WARM_RUNS = 500, 5, 30
BRANCHES, NAP = 100, 0.05
MESSAGES = 1000
ANSWERS = 10
SLOW_RUNS, SLOW_SECONDS = 1000, 5
TOKENS = 10_000
RATE = 50
WORK = 0.1
FORK = multiprocessing.get_context("fork")

# The columns and indexes of tests.bank's Ledger.
LEDGER = """CREATE TABLE ledger (id bigserial PRIMARY KEY, account_id bigint, key varchar(200) NOT NULL DEFAULT '',
    amount numeric(14, 2) NOT NULL, note text NOT NULL DEFAULT '');
CREATE INDEX ON ledger (account_id); CREATE INDEX ON ledger (key); CREATE INDEX ON ledger (key varchar_pattern_ops)"""


def connect(url, **options):
    import psycopg

    return psycopg.connect(url, autocommit=True, **options)


def scalar(db, sql):
    return db.execute(sql).fetchone()[0]


def expect(found, wanted):
    if found != wanted:
        raise AssertionError(f"Wanted {wanted!r:.300}, and found {found!r:.300}")


def timed(function, *arguments, **options):
    """Milliseconds, and the result."""
    start = now()
    result = function(*arguments, **options)
    return (now() - start) * 1000, result


def median_ms(function, repeat):
    return median(timed(function)[0] for _ in range(repeat))


def let_workers_rest():
    """Outlasts a shift's lingering. The jitter keeps what follows out of phase with any polling."""
    time.sleep(random.uniform(0.3, 0.4))


def step_trials(run, *, count=lambda result: result, inserted=None):
    """`run(n)` does a whole run of n steps, `count` reads its counter, and `inserted()` counts business rows."""

    def ms_per_step(steps):
        before = inserted() if inserted else 0
        wall, result = timed(run, steps)
        expect(count(result), steps)
        if inserted:
            expect(inserted() - before, steps)
        return wall / steps

    while True:
        ms_per_step(20)
        yield {"ms": median(ms_per_step(STEPS) for _ in range(3))}


def fanout_trials(run, *, total=lambda result: result):
    """`run()` does a whole run, and `total` reads its sum of the branch numbers."""
    for _ in range(3):
        run()
    while True:
        run()
        let_workers_rest()
        wall, result = timed(run)
        expect(total(result), sum(range(BRANCHES)))
        yield {"ms": wall}


def answer_trials(once):
    """`once()` returns the seconds from the answering call to the first line of the next step."""
    while True:
        once()
        yield {"ms": median(once() for _ in range(ANSWERS)) * 1000}


@cache
def _prose():
    from pydoc_data.topics import topics

    return " ".join(" ".join(topics.values()).encode("ascii", "ignore").decode().split())


def message(number):
    """1 KB of real English, so that compression is neither defeated nor flattered."""
    start = number * 1000 % (len(_prose()) - 1000)
    return {"role": "assistant", "content": _prose()[start : start + 1000]}


def growth_trials(url, run, loaders, ticks):
    """Each step of `run(n)` notes its start in `ticks`. `loaders(result)` gives loads of the last and middle lists."""
    db, size = connect(url), "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables"
    run(20)
    while True:
        ticks.clear()
        before = scalar(db, size)
        result = run(MESSAGES)
        grown = scalar(db, size) - before
        gaps = [(later - earlier) * 1000 for earlier, later in pairwise(ticks)]
        last, middle = loaders(result)
        for load, length in ((last, MESSAGES), (middle, MESSAGES // 2)):
            # LangGraph's delta channel gives message objects back.
            texts = [one["content"] if isinstance(one, dict) else one.content for one in load()]
            expect(texts, [message(number)["content"] for number in range(length)])
        yield {
            "mb": grown / 1e6,
            "first": median(gaps[:50]),
            "last": median(gaps[-50:]),
            "load": median_ms(last, 7),
            "middle": median_ms(middle, 7),
        }
