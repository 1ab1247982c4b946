"""An order that is reserved, charged, perhaps approved, and then waits for its carrier."""

from datetime import date, timedelta
from typing import TypedDict

from agentflow import END, START, Graph, Wait, register


class Order(TypedDict, total=False):
    amount: int
    parcel: str
    arrives: date


class Shop:
    """`log` has what was done, and `keys` each charge's idempotency key. The calls named in `broken` raise."""

    def __init__(self, *broken, approval=None, graph_options=None, **wait):
        self.log, self.keys, self.broken = [], [], set(broken)
        graph = Graph("shop", Order, **(graph_options or {}))
        graph.add("reserve_stock", lambda: self._do("reserve"), undo=lambda: self._do("release"))
        graph.add("charge", self._charge, undo=lambda: self._do("refund"), atomic=False)
        graph.add("pack", lambda: None, approval=approval, cost=5 if graph_options else None)
        graph.add("shipped", Wait("arrives", **{"deadline": timedelta(days=3), "on_deadline": "chase", **wait}))
        graph.add("chase", lambda: None)
        graph.edge(START, "reserve_stock", "charge", "pack", "shipped", END)
        graph.edge("chase", END)
        self.graph = register(graph)

    def _charge(self, ctx):
        self.keys.append(ctx.idempotency_key)
        self._do("charge")

    def _do(self, name):
        if name in self.broken:
            raise ValueError(f"No {name} today")
        self.log.append(name)
