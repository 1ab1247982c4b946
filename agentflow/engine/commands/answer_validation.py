"""Checks the changes that come with an answer, the same way for every door."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from django.core.exceptions import ValidationError
from django.core.files import File as DjangoFile
from django.core.files.uploadedfile import UploadedFile
from django.db.models import QuerySet
from django.forms import BoundField, FileField, MultiValueField
from django.utils.translation import gettext as _

from agentflow.display import words
from agentflow.engine.state import edit_rules, sealing, visits
from agentflow.engine.state.visits import Visit
from agentflow.errors import InvalidAnswer, InvalidState, MissingInput, _Misfit, _suggest
from agentflow.graph import host
from agentflow.graph.file import File
from agentflow.graph.functions import evaluate, on_callers_values
from agentflow.graph.review import APPROVE, REJECT, Review
from agentflow.graph.state import Delta, State, Writer
from agentflow.graph.terms import Terms
from agentflow.models.base import load_rows

Errors = dict[str, list[str]]
_MOST_UNKNOWN_KEYS = 20


def vet(visit: Visit, review: Review | None, terms: Terms, decision: str, changes: Any) -> dict[str, Any]:
    """The changes that differ from what was shown, as they are stored. Raises InvalidAnswer with every fault."""
    if changes is not None and not isinstance(changes, Mapping):
        raise InvalidAnswer({"changes": [f"Expected a dict of keys and values, not {type(changes).__name__}."]})
    if decision == REJECT:
        return {}
    errors: Errors = defaultdict(list)
    shown = visit.frame.state.after(Delta(set=terms.changes))
    given = {}
    for name, value in (changes or {}).items():
        if name in terms.edit:
            given[name] = value
        elif len(errors) < _MOST_UNKNOWN_KEYS:
            errors[str(name)].append(f"This is not one of the keys that may be changed. {_suggest(name, terms.edit)}")
    own: dict[str, Any] = {}
    with ExitStack() as opened:
        if review and review.form and (given or decision == APPROVE):
            validate = partial(_through_form, review.form, visit, shown, given, errors, opened)
            given = host.call_as("the review's form", validate, whole=decision == APPROVE)
        for name, value in given.items():
            try:
                writer = Writer(visit.plan.codec, shown, load_rows, visit.writer().keep)
                changed = writer.replace({name: value}).finish().set
                edit_rules.protect_reducers(visit.run, changed)
                own |= changed
            except InvalidState as error:
                errors[name].append(str(error))
    view = visit.view(visits.changed(visit, Delta(set={**terms.changes, **own})))
    if decision == APPROVE:
        for name in terms.edit:
            if name not in view and name not in errors:
                errors[name].append(_("This must be filled in to approve."))
        _check_rows(visit, terms, view, errors)
        if review and review.check and not errors:
            _check(review, view, errors)
    if errors:
        raise InvalidAnswer(errors)
    return sealing.values(visit.run, visit.plan, own)


def _check_rows(visit: Visit, terms: Terms, view: Mapping[str, Any], errors: Errors) -> None:
    """What is approved must still exist, or the run would fail after the reviewer has been told that all is well."""
    for name, key in visit.plan.codec.stored.items():
        if name in terms.guards and key.has_refs and name in view and name not in errors:
            try:
                view[name]
            except _Misfit:
                raise
            except InvalidState:
                message = _("“%s” refers to something that has been deleted, so this cannot be approved as it is.")
                errors[name if name in terms.edit else "__all__"].append(message % words.label(name))


def _through_form(
    form_class: Any,
    visit: Visit,
    shown: State,
    given: dict[str, Any],
    errors: Errors,
    opened: ExitStack,
    *,
    whole: bool,
) -> dict[str, Any]:
    view = visit.view(shown)
    data = {**{name: view[name] for name in form_class.base_fields if name in view}, **given}
    for name, field in form_class.base_fields.items():
        if isinstance(field, MultiValueField) and name in data:
            parts = field.widget.decompress(data[name])
            data |= {name + suffix: part for suffix, part in zip(field.widget.widgets_names, parts, strict=False)}
    takes_files = [name for name, field in form_class.base_fields.items() if isinstance(field, FileField)]
    if takes_files:  # to a FileField, an untouched file is its initial value, and None is its "clear" box
        uploads = {name: _as_upload(given[name], opened) for name in takes_files if name in given}
        data |= {f"{name}-clear": "on" for name, upload in uploads.items() if upload is None}
        form = form_class(data=data, files=uploads, initial={name: view.get(name) for name in takes_files})
    else:
        form = form_class(data=data)
    for name, messages in form.errors.items():
        if whole or name in given or name == "__all__":
            errors[name] += messages
    cleaned = [(name, value or None if name in takes_files else value) for name, value in form.cleaned_data.items()]
    return {name: value for name, value in cleaned if name in given or (whole and _was_derived(form[name], value))}


def _as_upload(value: Any, opened: ExitStack) -> Any:
    if not isinstance(value, File):
        return value
    content: DjangoFile[Any] = opened.enter_context(value.open())
    return UploadedFile(content, value.name, value.content_type, value.size)


def _was_derived(field: BoundField, cleaned: Any) -> bool:
    """Whether the form's own `clean` set this value. A field that merely tidied an untouched one changed nothing."""
    is_file = isinstance(field.field, FileField)
    untouched = field.initial if is_file else field.field.clean(field.data)
    return list(cleaned) != list(untouched) if isinstance(cleaned, QuerySet) else bool(cleaned != untouched)


def _check(review: Review, view: Mapping[str, Any], errors: Errors) -> None:
    try:
        with on_callers_values("The review's check", expected=(ValidationError,)):
            evaluate(review.check, view)
    except ValidationError as error:
        found = error.message_dict if hasattr(error, "error_dict") else {"__all__": error.messages}
        for name, messages in found.items():
            errors[name] += messages
    except (InvalidState, MissingInput) as error:
        errors["__all__"].append(str(error))
