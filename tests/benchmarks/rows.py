"""The table's rows: who contends in each, what is compared, and the targets."""

from dataclasses import dataclass

from tests.benchmarks.turns import Contender


@dataclass(frozen=True)
class Figure:
    """Numbers are named "contender.number". With `other`, a label and a number, the target is for the ratio."""

    title: str
    unit: str
    ours: str
    other: tuple[str, str] | None = None
    at_most: float | None = None
    at_least: float | None = None


@dataclass(frozen=True)
class Row:
    contenders: dict[str, Contender]
    figures: list[Figure]
    repeat: int = 5


ROWS = {
    "step": Row(
        {
            "ours": Contender("ours_inline.steps"),
            "langgraph": Contender("peer_langgraph.steps"),
            "dbos": Contender("peer_dbos.steps"),
            "driver": Contender("driver.steps"),
        },
        [
            Figure("One trivial step", "ms", "ours.ms", ("LangGraph", "langgraph.ms"), at_most=0.7),
            Figure("One trivial step", "ms", "ours.ms", ("DBOS", "dbos.ms"), at_most=1),
            Figure("One trivial step", "ms", "ours.ms", ("Bare driver", "driver.ms")),
        ],
    ),
    "insert": Row(
        {
            "ours": Contender("ours_inline.steps", insert=True),
            "dbos": Contender("peer_dbos.steps", insert=True),
            "driver": Contender("driver.steps", insert=True),
        },
        [
            Figure("One step with a business insert", "ms", "ours.ms", ("DBOS transaction", "dbos.ms"), at_most=0.4),
            Figure("One step with a business insert", "ms", "ours.ms", ("Bare driver", "driver.ms")),
        ],
    ),
    "sqlite": Row(
        {
            "ours": Contender("ours_inline.steps", sqlite=True),
            "langgraph": Contender("peer_langgraph.sqlite_steps", sqlite=True),
        },
        [Figure("One step on SQLite", "ms", "ours.ms", ("LangGraph", "langgraph.ms"), at_most=0.6)],
    ),
    "queue": Row(
        {
            "ours": Contender("ours_cluster.queue"),
            "langgraph": Contender("peer_langgraph.two_processes"),
            "dbos": Contender("peer_dbos.queue"),
            "dbos_8": Contender("peer_dbos.queue", worker_concurrency=8),
        },
        [
            Figure("500 queued runs of 5 steps", "runs/s", "ours.rate", other, at_least=1.2)
            for other in (
                ("LangGraph in-process", "langgraph.rate"),
                ("DBOS queue", "dbos.rate"),
                ("DBOS queue, 8 at once a worker", "dbos_8.rate"),
            )
        ],
        repeat=3,
    ),
    "fanout": Row(
        {
            "ours": Contender("ours_cluster.fanout", atomic=False),
            "atomic": Contender("ours_cluster.fanout", atomic=True),
            "threads": Contender("peer_langgraph.fanout", max_concurrency=100),
            "default": Contender("peer_langgraph.fanout"),
        },
        [
            Figure(
                "100 branches, `atomic=False`", "ms", "ours.ms", ("LangGraph, 100 threads", "threads.ms"), at_most=2
            ),
            Figure("100 branches, `atomic=False`", "ms", "ours.ms", ("LangGraph, default pool", "default.ms")),
            Figure("100 branches, atomic", "ms", "atomic.ms", ("LangGraph, 100 threads", "threads.ms"), at_most=2),
        ],
    ),
    "growth": Row(
        {
            "ours": Contender("ours_inline.growth"),
            "delta": Contender("peer_langgraph.growth", delta=True),
            "list": Contender("peer_langgraph.growth", delta=False, once=True),
            "dbos": Contender("peer_dbos.growth"),
        },
        [
            Figure("1,000 steps of 1 KB: size", "MB", "ours.mb", at_most=2.5),
            Figure("Size", "MB", "ours.mb", ("LangGraph", "list.mb")),
            Figure("Size", "MB", "ours.mb", ("LangGraph delta channel", "delta.mb")),
            Figure("Size", "MB", "ours.mb", ("DBOS", "dbos.mb")),
            Figure("Load the last state", "ms", "ours.load", ("LangGraph delta channel", "delta.load"), at_most=1),
            Figure("Load the last state", "ms", "ours.load", ("DBOS", "dbos.load")),
            Figure("Load step 500", "ms", "ours.middle", ("LangGraph delta channel", "delta.middle"), at_most=1),
            Figure("The last steps", "ms", "ours.last", ("The first steps", "ours.first"), at_most=1.2),
        ],
        repeat=3,
    ),
    "answer": Row(
        {"ours": Contender("ours_cluster.answer"), "dbos": Contender("peer_dbos.answer")},
        [Figure("From an answer to the next step", "ms", "ours.ms", ("DBOS", "dbos.ms"), at_most=3)],
        repeat=3,
    ),
    "slow": Row(
        {"ours": Contender("ours_cluster.slow")},
        [
            Figure("200 steps of 2 s", "s", "ours.seconds", ("One step", "ours.one_step"), at_most=3),
            Figure("Connections at the peak", "", "ours.connections", at_most=25),
            Figure("Memory at the peak", "MB", "ours.mb", at_most=400),
        ],
        repeat=3,
    ),
    "scale": Row(
        {
            "full": Contender("ours_scale.costs", finished=1_000_000, waiting=100_000),
            "empty": Contender("ours_scale.costs"),
        },
        [
            Figure(f"{title} beside 1,100,000 runs", "ms", f"full.{key}", ("Empty tables", f"empty.{key}"), at_most=1.2)
            for title, key in (
                ("A step", "step"),
                ("A claim", "claim"),
                ("A worker's sweep", "sweep"),
                ("A full sweep", "full_sweep"),
            )
        ],
    ),
    "map": Row(
        {"small": Contender("ours_inline.mapped", items=1000), "large": Contender("ours_inline.mapped", items=10_000)},
        [Figure("A map of 10,000 items", "s", "large.seconds", ("1,000 items", "small.seconds"), at_most=12)],
        repeat=3,
    ),
    "tokens": Row(
        {"ours": Contender("ours_inline.tokens"), "driver": Contender("driver.tokens", once=True)},
        [
            Figure("A step that emits 10,000 tokens", "ms", "ours.ms", ("A commit for each", "driver.ms"), at_most=1),
            Figure("Its commits", "", "ours.commits", at_most=100),
        ],
    ),
    "idle": Row(
        {"ours": Contender("ours_cluster.idle", once=True)},
        [
            Figure("An idle cluster: on agentflow's tables", "queries/s", "ours.agentflow", at_most=10),
            Figure("With django-q2's polling at 10 ms", "queries/s", "ours.all"),
        ],
    ),
}
