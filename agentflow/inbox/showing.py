"""Stored values as rows for a page: typed by the graph's code where it still exists, and plain otherwise."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any

from django.db.models import Model
from django.http import HttpRequest
from django.template.loader import render_to_string
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from agentflow import access
from agentflow.display import conversation, diff, words
from agentflow.display.values import Painter, even, worded
from agentflow.graph.annotations import Table
from agentflow.graph.codec import Load
from agentflow.graph.file import File
from agentflow.graph.plan import Plan
from agentflow.graph.registry import find_plan
from agentflow.graph.secret import MASK, is_sealed
from agentflow.inbox import sites
from agentflow.models import PendingResponse, Run, masking
from agentflow.models.base import load_rows

_MOST_MESSAGES = 100


@dataclass
class Row:
    name: str
    html: SafeString
    is_wide: bool = False

    @property
    def label(self) -> str:
        return words.label(self.name)


def public(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("_")]


def typed(plan: Plan | None, name: str, plain: Any, load: Load) -> Any:
    if plan is None or name not in plan.codec.keys:
        return plain
    return worded(plan.codec.typed({name: plain}, load)[name], plan.codec.keys[name].annotation)


class Shower:
    """Shows one run's values to one user. `is_cut` says whether a page should offer `?whole`.

    `link` gives a file's address, or "". The usual one is for the run's own pages. Secrets are masked
    unless the user has `view_secrets`, or `reads_secrets` says otherwise.
    """

    def __init__(
        self,
        request: HttpRequest,
        run: Run,
        link: Callable[[File], str] | None = None,
        *,
        reads_secrets: Callable[[], bool] | None = None,
        load: Load | None = None,
    ) -> None:
        self._reads_secrets = cache(reads_secrets or (lambda: access.reads_secrets(request.user)))
        self._run, self._link, self._load = run, link or self._link_in_run, load or _rows_or_ghosts
        self._request, self._site = request, sites.site_for(request)
        self._plan = find_plan(run.graph, run.scope)
        self._whole = "whole" in request.GET
        self._painters: list[Painter] = []
        self._skipped_messages = False

    @property
    def is_cut(self) -> bool:
        return self._skipped_messages or any(painter.is_cut for painter in self._painters)

    def rows(self, values: Mapping[str, Any], names: Iterable[str] | None = None) -> list[Row]:
        return [self.row(name, values[name]) for name in (public(values) if names is None else names)]

    def row(self, name: str, plain: Any) -> Row:
        plain = self._readable(name, {name: plain})[name]
        if messages := conversation.read(name, plain):
            return Row(name, self._conversation(messages), is_wide=True)
        return Row(name, self.painter().paint(self._typed(name, plain)))

    def decided(self, asked: Mapping[str, Any], changed: Mapping[str, Any]) -> list[Row]:
        """The values as an answer left them. Those that it changed come first, each with what it was."""
        rows = self.rows(changed)
        for row in (row for row in rows if asked.get(row.name) is not None):
            old, new = (self._typed(row.name, self._readable(row.name, side)[row.name]) for side in (asked, changed))
            sides = [self.painter().paint(one, places=even([old, new])) for one in (new, old)]
            row.html = format_html('{}<div class="af-quiet">{} <del>{}</del></div>', sides[0], _("Before:"), sides[1])
        return rows + self.rows(asked, [name for name in public(asked) if name not in changed])

    def sent(self, path: str, plain: Any) -> SafeString | None:
        """The value of a message for the Wait at this path, unless it has none or is for a hidden key."""
        if self._plan and path in self._plan.waits:
            plan, node = self._plan.waits[path]
            if into := node.action.into:
                plain = self._readable(into, {into: plain})[into]
                plain = typed(plan, into, plain, self._load) if public([into]) else None
        return None if plain is None else self.painter().paint(MASK if is_sealed(plain) else plain)

    def changes(self, before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Row]:
        return [self._change(name, before, after) for name in public(diff.changed_keys(before, after))]

    def sides(self, name: str, left: Mapping[str, Any], right: Mapping[str, Any]) -> list[SafeString]:
        """One key of two states. Texts have their differences marked."""
        left, right = self._readable(name, left), self._readable(name, right)
        old, new = left.get(name), right.get(name)
        if isinstance(old, str) and isinstance(new, str) and type(self._typed(name, old)) is str:
            pieces = diff.by_word(old, new)
            return [self.painter().pieces([one for one in pieces if one[0] != other]) for other in ("added", "removed")]
        return [self.row(name, side[name]).html if name in side else escape("—") for side in (left, right)]

    def painter(self) -> Painter:
        self._painters.append(Painter(self._named_row, self._link, whole=self._whole))
        return self._painters[-1]

    def _change(self, name: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Row:
        before, after = self._readable(name, before), self._readable(name, after)
        said = conversation.read(name, before.get(name)) or []
        if messages := conversation.read(name, after.get(name)):
            new = messages[len(said) :] if messages[: len(said)] == said else messages
            return Row(name, self._conversation(new), is_wide=True)
        if said:
            return Row(name, self.painter().removed(_("The whole conversation")))
        if name not in before:
            return Row(name, self.painter().added(self._typed(name, after[name])))
        if name not in after:
            return Row(name, self.painter().removed(self._typed(name, before[name])))
        return Row(name, self.painter().change(self._typed(name, before[name]), self._typed(name, after[name])))

    def _readable(self, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """That one key, if it is there."""
        return masking.for_reader(self._run.graph, {name: values[name]} if name in values else {}, self._reads_secrets)

    def _typed(self, name: str, plain: Any) -> Any:
        return typed(self._plan, name, plain, self._load)

    def _link_in_run(self, file: File) -> str:
        return sites.link(f"{self._site.name}:agentflow_run_file", self._run.pk, file._id) if self._site else ""

    def _named_row(self, row: Model) -> SafeString:
        if row._state.adding:
            gone = _("%(model)s %(key)s (deleted)") % {"model": capfirst(row._meta.verbose_name), "key": row.pk}
            return format_html('<span class="af-cut">{}</span>', gone)
        url = sites.admin_link(self._request, self._site, row)
        return format_html('<a href="{}">{}</a>', url, escape(str(row))) if url else escape(str(row))

    def _conversation(self, messages: list[conversation.Message]) -> SafeString:
        shown = messages if self._whole else messages[-_MOST_MESSAGES:]
        self._skipped_messages |= len(shown) < len(messages)
        replies = [message for message in messages if message.role == "assistant"]
        costs = [reply.cost for reply in replies if reply.cost is not None]
        context = {
            "turns": [self._turn(message) for message in shown],
            "skipped": len(messages) - len(shown),
            "tokens_in": sum(reply.input_tokens or 0 for reply in replies),
            "tokens_out": sum(reply.output_tokens or 0 for reply in replies),
            "cost": words.cost(sum(costs, Decimal(0))) if costs else "",
            "is_partly_priced": len(costs) < len(replies),
        }
        return render_to_string("agentflow/conversation.html", context)

    def _turn(self, message: conversation.Message) -> dict[str, Any]:
        painter = self.painter()
        return {
            "message": message,
            "content": painter.paint(message.content) if message.content else "",
            "calls": [(call.name, painter.paint(call.arguments)) for call in message.tool_calls],
            "cost": "" if message.cost is None else words.cost(message.cost),
        }


def preloaded(questions: Iterable[PendingResponse]) -> Load:
    """A `load` for showing these questions' values, whose rows are fetched with one query for each model."""
    wanted: dict[Table, set[Any]] = defaultdict(set)

    def note(model: type[Model], pks: Collection[Any], using: str | None = None) -> Mapping[Any, Model]:
        wanted[model, using].update(pks)
        return {pk: model(pk=pk) for pk in pks}

    for pending in questions:
        if plan := find_plan(pending.run.graph, pending.run.scope):
            plan.codec.typed(masking.for_reader(pending.graph, pending._plain_values(), lambda: True), note)
    found: dict[Table, Mapping[Any, Model]] = {}

    def load(model: type[Model], pks: Collection[Any], using: str | None = None) -> Mapping[Any, Model]:
        if not wanted[model, using] >= set(pks):
            return _rows_or_ghosts(model, pks, using)
        if (model, using) not in found:
            found[model, using] = _rows_or_ghosts(model, wanted[model, using], using)
        return found[model, using]

    return load


def _rows_or_ghosts(model: type[Model], pks: Collection[Any], using: str | None = None) -> Mapping[Any, Model]:
    """A deleted row comes as an unsaved instance, so that the rest of its value still shows."""
    found = load_rows(model, pks, using)
    return {pk: found[pk] if pk in found else model(pk=pk) for pk in pks}
