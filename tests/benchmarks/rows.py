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
    is_peak: bool = False
    """The highest of the trials counts, and not their median."""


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
            Figure("500 queued runs of 5 steps", "runs/s", "ours.rate", other, at_least=target)
            for other, target in (
                (("LangGraph in-process", "langgraph.rate"), 1.2),
                (("DBOS queue", "dbos.rate"), 1.6),
                (("DBOS queue, 8 at once a worker", "dbos_8.rate"), 1.6),
            )
        ],
        repeat=3,
    ),
    "fanout": Row(
        {
            "ours": Contender("ours_cluster.fanout", graph="fan"),
            "atomic": Contender("ours_cluster.fanout", graph="atomic_fan"),
            "threads": Contender("peer_langgraph.fanout", max_concurrency=100),
            "default": Contender("peer_langgraph.fanout"),
        },
        [
            Figure(
                "100 branches, `atomic=False`", "ms", "ours.ms", ("LangGraph, 100 threads", "threads.ms"), at_most=1.5
            ),
            Figure("100 branches, `atomic=False`", "ms", "ours.ms", ("LangGraph, default pool", "default.ms")),
            Figure("100 branches, atomic", "ms", "atomic.ms", ("LangGraph, 100 threads", "threads.ms"), at_most=1.5),
        ],
    ),
    "writers": Row(
        {
            "inserting": Contender("ours_cluster.fanout", graph="inserting_fan"),
            "plain": Contender("ours_cluster.fanout", graph="atomic_fan"),
        },
        [Figure("100 branches that each insert a row", "ms", "inserting.ms", ("No query", "plain.ms"), at_most=2)],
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
        [Figure("From an answer to the next step", "ms", "ours.ms", ("DBOS", "dbos.ms"), at_most=2)],
        repeat=3,
    ),
    "untuned": Row(
        {"ours": Contender("ours_cluster.untuned_answer")},
        [
            Figure("From an answer to the next step, untuned", "ms", "ours.ms", at_most=100),
            Figure("The slowest answer", "ms", "ours.slowest", is_peak=True),
        ],
        repeat=1,
    ),
    "fair": Row(
        {"ours": Contender("ours_sharing.fairness", once=True)},
        [
            *(
                figure
                for title, key in (
                    ("A short run", "short"),
                    ("A just-approved run", "approved"),
                    ("A small tenant's 10 runs", "tenant"),
                )
                for figure in (
                    Figure(f"{title} beside a map and a backlog: slowest", "ms", f"ours.{key}", at_most=1000),
                    Figure("Median", "ms", f"ours.median_{key}"),
                )
            ),
            Figure("Rounds timed", "", "ours.rounds"),
        ],
    ),
    "rate": Row(
        {"ours": Contender("ours_sharing.rate")},
        [
            Figure("A rate of 50: the most in any second", "starts", "ours.most", at_most=50, is_peak=True),
            Figure("The mean", "starts/s", "ours.mean", at_least=45),
        ],
        repeat=1,
    ),
    "slow": Row(
        {"ours": Contender("ours_cluster.slow")},
        [
            Figure("1,000 steps of 5 s", "s", "ours.seconds", ("One step", "ours.one_step"), at_most=2),
            Figure("Connections at the peak", "", "ours.connections", at_most=25, is_peak=True),
            Figure("Memory at the peak", "MB", "ours.mb", at_most=600, is_peak=True),
        ],
        repeat=3,
    ),
    "clusters": Row(
        {str(count): Contender("ours_cluster.mostly_waiting", count=count) for count in (1, 2, 4)},
        [
            Figure("Work that mostly waits, on 2 clusters", "runs/s", "2.rate", ("1 cluster", "1.rate")),
            Figure("On 4 clusters", "runs/s", "4.rate", ("1 cluster", "1.rate"), at_least=3),
            *(Figure(f"The clusters' CPU, with {count}", "cores", f"{count}.cores") for count in (1, 2, 4)),
            *(Figure(f"The machine's CPU, with {count}", "%", f"{count}.busy") for count in (1, 2, 4)),
        ],
        repeat=1,
    ),
    "claim": Row(
        {
            "line": Contender("ours_scale.crowded_claims", in_line=100_000),
            "lanes": Contender("ours_scale.crowded_claims", in_lanes=100_000),
            "empty": Contender("ours_scale.crowded_claims"),
        },
        [
            Figure(f"A claim of {size} {where}", "ms", f"{key}.{size}", ("Empty tables", f"empty.{size}"), at_most=1.5)
            for where, key in (("beside 100,000 runs at a full limit", "line"), ("in 10,000 lanes", "lanes"))
            for size in ("one", "eight")
        ],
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
        {
            "small": Contender("ours_inline.mapped", items=1000),
            "step": Contender("ours_inline.steps"),
            "large": Contender("ours_inline.mapped", items=10_000, once=True),
            "workers": Contender("ours_cluster.mapped", items=10_000, once=True),
        },
        [
            Figure("A branch in a map of 10,000", "ms", "large.branch", ("A step", "step.ms"), at_most=2),
            Figure("The same on the cluster", "ms", "workers.branch", ("A step", "step.ms"), at_most=2),
            Figure("A map of 10,000 items", "s", "large.seconds", ("1,000 items", "small.seconds"), at_most=12),
        ],
        repeat=3,
    ),
    "tokens": Row(
        {"ours": Contender("ours_inline.tokens"), "driver": Contender("driver.tokens", once=True)},
        [
            Figure("A step that emits 10,000 tokens", "ms", "ours.ms", ("A commit for each", "driver.ms"), at_most=1),
            Figure("Its commits", "", "ours.commits", at_most=100),
        ],
    ),
    "agent": Row(
        {"ours": Contender("ours_agents.conversations")},
        [
            Figure("A wrapped agent's 200 tool calls", "ms", "ours.ms_200", ("20 calls", "ours.ms_20"), at_most=12),
            Figure("The bare agent's", "ms", "ours.bare_200", ("20 calls", "ours.bare_20")),
            Figure("What agentflow adds", "ms", "ours.added_200", ("20 calls", "ours.added_20"), at_most=12),
            Figure("Their storage", "KB", "ours.kb_200", ("20 calls", "ours.kb_20"), at_most=12),
            Figure("Added to each call, of 20", "ms", "ours.call_20", at_most=5),
            Figure("Added to each call, of 200", "ms", "ours.call_200", at_most=5),
            Figure("The same, with each request's cost recorded", "ms", "ours.priced_200", at_most=5),
        ],
        repeat=3,
    ),
    "idle": Row(
        {"ours": Contender("ours_cluster.idle", once=True)},
        [
            Figure("An idle cluster: on agentflow's tables", "queries/s", "ours.agentflow", at_most=10),
            Figure("With django-q2's polling at 10 ms", "queries/s", "ours.all"),
        ],
    ),
}
