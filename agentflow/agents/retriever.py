"""Answers questions from the ORM: a model writes a structured query, which we check, compile and run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, TypedDict

from django.conf import settings
from django.utils import timezone
from pydantic import Field

from agentflow import END, START, Context, Graph, InvalidGraph, append
from agentflow.agents.llm import Llm, model_retry
from agentflow.agents.messages import Message, Outcome, as_text, feedback, result_of, turns_taken
from agentflow.agents.orm.compiler import compile_query
from agentflow.agents.orm.guard import read_only
from agentflow.agents.orm.query import InvalidQuery, Query, parse
from agentflow.agents.orm.sources import Catalog, Source
from agentflow.agents.schemas import Offer, Parameters
from agentflow.agents.tools import Callee, report_failure

_RUN, _DECLINE = "run_query", "cannot_answer"
_INSTRUCTIONS = """\
Turn the question into one call of run_query. If the sources below cannot answer it, call cannot_answer.
Follow relations with double underscores, like customer__name. A condition through a relation that has many rows
means "at least one such row". The sources already hold only what the person who asks may see.
Today is {today:%A %Y-%m-%d}, in the time zone {zone}.

{sources}"""
_QUESTION = Annotated[str, Field(description="One question in plain words, with the names, ids and dates it needs.")]


@dataclass(frozen=True)
class Retrieval:
    """`query` is the structured query that gave `rows`. `truncated` says that `max_rows` left some out."""

    rows: list[dict[str, Any]]
    query: dict[str, Any]
    truncated: bool


class _State(TypedDict, total=False):
    question: str
    messages: Annotated[list[Message], append]
    _outcome: Outcome


@cache
def _offers() -> list[Offer]:
    return [
        Offer(_RUN, "Runs one read-only query.", Query.model_json_schema()),
        Offer(_DECLINE, "Says why the sources cannot answer.", Parameters(_DECLINE, {"reason": str}).schema),
    ]


class OrmRetriever:
    """Answers a question from the listed fields of the listed querysets, and from nothing else."""

    _tool_name = "query_database"

    def __init__(
        self,
        sources: Iterable[Source],
        *,
        model: Any = None,
        max_rows: int = 100,
        max_retries: int = 2,
        timeout: float | timedelta = 5,
    ) -> None:
        self._sources = list(sources) if isinstance(sources, Iterable) else []
        self._model, self._max_rows, self._max_retries = model, max_rows, max_retries
        self._timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not self._sources or not all(isinstance(source, Source) for source in self._sources):
            raise InvalidGraph("OrmRetriever takes a list of at least one Source(queryset, fields=[...]).")
        for name, value, least in (("max_rows", max_rows, 1), ("max_retries", max_retries, 0)):
            if not isinstance(value, int) or value < least:
                raise InvalidGraph(f"OrmRetriever's {name} must be a whole number, {least} or more: got {value!r}.")
        if not isinstance(self._timeout, int | float) or not 0 < self._timeout <= 86400:
            raise InvalidGraph(f"OrmRetriever's timeout must be above 0 seconds, and at most a day: got {timeout!r}.")

    def retrieve(self, question: str, *, user: Any = None) -> Retrieval:
        messages: list[Message] = [{"role": "user", "content": question}]
        while True:
            messages.append(self._plan(Llm(self._model), messages, user))
            found = self._try(messages, user)
            if isinstance(found, Retrieval):
                return found
            messages += found

    def _plan(self, llm: Llm, messages: list[Message], user: Any, ctx: Context | None = None) -> Message:
        instructions = _INSTRUCTIONS.format(
            today=timezone.localtime() if settings.USE_TZ else datetime.now(),
            zone=timezone.get_current_timezone_name(),
            sources=Catalog(self._sources, user).describe(),
        )
        return llm.ask(instructions, messages, _offers(), ctx=ctx)

    def _try(self, messages: list[Message], user: Any) -> Retrieval | list[Message]:
        """Runs the query in the last reply. Returns what to tell the model if it may try again, and else raises."""
        calls = messages[-1].get("tool_calls", [])
        names = [call["name"] for call in calls]
        if names == [_DECLINE]:
            raise InvalidQuery(f"The listed sources cannot answer this question: {calls[0]['arguments']}")
        try:
            if names != [_RUN]:
                raise InvalidQuery(f"Reply with exactly one call, of {_RUN} or {_DECLINE}.")
            return self._run(parse(calls[0]["arguments"]), Catalog(self._sources, user))
        except InvalidQuery as error:
            if (attempts := turns_taken(messages)) > self._max_retries:
                raise InvalidQuery(f"The model wrote no valid query in {attempts} tries. The last: {error}") from error
            return [result_of(call, "invalid", str(error)) for call in calls] or [feedback(str(error))]

    def _run(self, query: Query, catalog: Catalog) -> Retrieval:
        plan = compile_query(query, catalog)
        with read_only(plan.rows.db, self._timeout):
            rows = plan.fetch(min(query.limit or self._max_rows + 1, self._max_rows + 1))
        shown = query.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        return Retrieval(rows[: self._max_rows], shown, truncated=len(rows) > self._max_rows)

    def _callee(self, caller: Llm, options: Mapping[str, Any]) -> Callee:
        """The same loop as `retrieve`, with each model call and each query as a step."""
        llm = caller.or_instead(self._model)

        def ask(question: str) -> _State:
            return {"messages": [{"role": "user", "content": question}]}

        def estimate(messages: list[Message]) -> Decimal:
            return llm.estimate(_INSTRUCTIONS, messages, _offers())

        def model(messages: list[Message], ctx: Context) -> _State:
            return {"messages": [self._plan(llm, messages, ctx.user, ctx)]}

        def query(messages: list[Message], ctx: Context) -> _State:
            found = self._try(messages, ctx.user)
            if not isinstance(found, Retrieval):
                return {"messages": found}
            done = result_of(messages[-1]["tool_calls"][0], "ok", f"Rows found: {len(found.rows)}.")
            return {"messages": [done], "_outcome": {"status": "ok", "content": as_text(found)}}

        def unless_done(node: str) -> Any:
            return lambda _outcome=None: END if _outcome else node

        graph = Graph(self._tool_name, _State, on_error=report_failure, **options)
        graph.add("ask", ask)
        retry = model_retry(options.get("retry"))
        graph.add("model", model, atomic=False, cost=estimate, retry=retry, limits=llm.limits)
        graph.add("query", query, atomic=False)
        graph.edge(START, "ask", "model")
        graph.route("model", unless_done("query"), ["query", END])
        graph.route("query", unless_done("model"), ["model", END])
        holds = "; ".join(f"{source.description} ({', '.join(source.fields)})".strip() for source in self._sources)
        description = f"Answers a question from the database, which holds: {holds}."
        return Callee(description, Parameters(self._tool_name, {"question": _QUESTION}), graph)
