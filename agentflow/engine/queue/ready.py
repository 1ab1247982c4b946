"""The SQL with which a rota finds and takes runs, on a queue or in a limit's line."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from agentflow.engine import db
from agentflow.models import Run


@dataclass(frozen=True)
class Ready:
    """The runs that match `where`. An index must hold them by `turn`, and then by `order`."""

    where: str
    params: list[Any]
    order: str
    turnless: db.Statement = ("NULL", [])
    """An expression that is 0 if any of them has no turn yet."""

    def look(self, start: int, count: int) -> tuple[int | None, list[int]]:
        """It hops along the index, and so reads one run of each turn."""
        first = f"(SELECT turn FROM agentflow_run WHERE {self.where} AND {{}} ORDER BY turn LIMIT 1)".format
        zero, its_params = self.turnless
        least = f"COALESCE({zero}, {first('turn > 0')})"
        sql = f"""WITH RECURSIVE hops (found, number) AS (SELECT {first("turn >= %s")}, 1 UNION ALL
            SELECT {first("turn > found")}, number + 1 FROM hops WHERE found IS NOT NULL AND number < %s)
        SELECT {least}, 0 UNION ALL SELECT found, number FROM hops WHERE found IS NOT NULL ORDER BY 2"""
        (lowest, _), *rest = db.query(sql, [*self.params, start, *self.params, count, *its_params, *self.params])
        return lowest, [turn for turn, _ in rest]

    def take(self, dealt: Counter[int], changes: str, values: list[Any]) -> list[tuple[int, Run]]:
        """Changes the first runs of each turn that nobody has locked, and gives each with that turn."""
        runs, current = db.table(Run), db.connection()
        if current.vendor != "postgresql":
            first = f"SELECT id FROM agentflow_run WHERE {self.where} AND turn = %s ORDER BY {self.order} LIMIT %s"
            sql = f"UPDATE agentflow_run SET {changes} WHERE id IN ({first}) RETURNING {{columns}}"
            with db.writing():
                found = {one[0]: db.fetch_runs(sql, [*values, *self.params, *one]) for one in dealt.items()}
            return [(turn, run) for turn, some in found.items() for run in some]
        # A range, since with `=` the planner may walk another index that gives the order, through all other turns.
        # The subqueries hide the arrays' lengths, or it would plan the statement anew each time.
        sql = f"""WITH taken AS (SELECT id AS pk, its
            FROM unnest((SELECT %s::bigint[]), (SELECT %s::int[])) AS dealt (its, most),
            LATERAL (SELECT id FROM agentflow_run WHERE {self.where} AND turn BETWEEN its AND its
                ORDER BY turn, {self.order} LIMIT most FOR NO KEY UPDATE SKIP LOCKED) first)
        UPDATE agentflow_run SET {changes} WHERE id = ANY(ARRAY(SELECT pk FROM taken))
        RETURNING (SELECT its FROM taken WHERE pk = id), {runs.columns}"""
        rows = db.query(sql, [list(dealt), list(dealt.values()), *self.params, *values], current)
        return [(turn, runs.instance(row, current)) for turn, *row in rows]
