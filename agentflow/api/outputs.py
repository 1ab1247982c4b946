"""What each route returns. A list's rows leave out the state, so that a page stays small."""

from functools import lru_cache
from typing import Any

from rest_framework.serializers import BooleanField, CharField, FloatField, IntegerField, ListField, UUIDField
from rest_framework.serializers import Serializer as BaseSerializer

from agentflow import access, models
from agentflow.api.fields import Amount, Choice, Json, Moment, Object, Username
from agentflow.graph.plan import Plan
from agentflow.graph.registry import find_plan
from agentflow.models import masking, shortage

_RUN_STATUS = ("RunStatus", models.Run.Status.values)


class Output(BaseSerializer[Any]):
    pass


class Values(Object):
    """State keys and their values. Secrets are masked, unless the context has a request whose user may see them."""

    def shown(self, graph: str, values: dict[str, Any], pending: Any = None) -> dict[str, Any]:
        request = self.context.get("request")
        return masking.for_reader(graph, values, lambda: bool(request and access.reads_secrets(request.user, pending)))


class Changes(Values):
    def to_representation(self, value: Any) -> dict[str, Any]:
        return self.shown(value.pending.graph, value._plain_changes(), value.pending)


class Shown(Values):
    def to_representation(self, value: models.PendingResponse) -> dict[str, Any]:
        return self.shown(value.graph, value._plain_values(), value)


class Update(Values):
    def to_representation(self, value: models.Checkpoint) -> dict[str, Any]:
        return self.shown(self.context.get("graph") or value.run.graph, value._plain_update())


class State(Values):
    def to_representation(self, value: models.Checkpoint) -> dict[str, Any]:
        return self.shown(value.run.graph, value._plain_state())


class Error(Output):
    code = CharField()
    detail = CharField()
    fields = Object(required=False, help_text="For a 400: the messages for each field or state key.")  # type: ignore[assignment]
    run = UUIDField(required=False, help_text="For `thread_busy`: the run that holds the thread, if it is in scope.")


class Health(Output):
    ok = BooleanField()
    overdue = FloatField(help_text="Seconds that the oldest due run has waited for a worker.")
    code = CharField(required=False)
    detail = CharField(required=False)


class Graph(Output):
    name = CharField()
    version = IntegerField()
    inputs = ListField(child=CharField(), allow_null=True, help_text="Null if it cannot be started over HTTP.")


class GraphDetail(Graph):
    nodes = ListField(child=Object())
    edges = ListField(child=Object())
    subgraphs = Object()
    input_schema = Object(allow_null=True, help_text="The JSON Schema of `input`.")


class Question(Output):
    id = UUIDField()
    run = UUIDField(source="run_id")
    key = CharField()
    path = CharField()
    kind = Choice("ResponseKind", models.PendingResponse.Kind.values)
    status = Choice("ResponseStatus", models.PendingResponse.Status.values)
    title = CharField()
    due_at = Moment(allow_null=True)


class Decision(Output):
    by = CharField(
        source="username",
        allow_null=True,
        help_text="A username or a guest's address. Null for the application or a deadline.",
    )
    is_guest = BooleanField()
    decision = CharField()
    changes = Changes(source="*")
    comment = CharField()
    created_at = Moment()

    def to_representation(self, instance: Any) -> dict[str, Any]:
        return {**super().to_representation(instance), "by": instance.username or None}


class ChangesSchema(Object):
    def to_representation(self, value: models.PendingResponse) -> dict[str, Any] | None:
        plan, editable = find_plan(value.run.graph, value.run.scope), tuple(value._terms.edit)
        if plan is None:
            return None
        schema, shown = schema_of(plan, editable), value._plain_values() if editable else {}
        unfilled = [name for name in editable if name not in shown]
        return {**schema, "required": unfilled} if unfilled else schema


class Labels(Object):
    def to_representation(self, value: dict[str, str]) -> dict[str, str]:
        return {name: label or name.replace("_", " ").capitalize() for name, label in value.items()}


class Shortage(CharField):
    def to_representation(self, value: Any) -> str:
        return shortage.of(value) if value.was_short else ""


class PendingResponse(Question):
    graph = CharField(source="run.graph")
    thread = CharField(source="run.thread")
    description = CharField()
    values = Shown(source="*", help_text="What the reviewer is shown, frozen when it was asked.")
    schema = ChangesSchema(
        source="*", allow_null=True, help_text="The JSON Schema of `changes`. Null if the graph's code is gone."
    )
    labels = Labels(source="_terms.labels", help_text="Each decision that may be given, with its button's text.")
    quorum = IntegerField(source="_terms.quorum")
    decisions = Decision(many=True)
    claimed_by = Username(allow_null=True)
    claimed_until = Moment(allow_null=True)
    delegate = BooleanField(help_text="Whether those who may answer it may also reassign it.")
    bulk = BooleanField(help_text="Whether it may be decided together with others.")
    assignment = CharField(help_text="Opaque. It changes whenever the question changes hands.")
    shortage = Shortage(source="*", help_text="Empty, or why it lacks people: `nobody`, `too_few` or `no_link`.")
    created_at = Moment()


class PendingReceipt(Output):
    """All that a user is told who may reassign a question, but may not read it. Even its title can hold values."""

    id = UUIDField()
    status = Choice("ResponseStatus", models.PendingResponse.Status.values)


class PendingResult(PendingResponse):
    """A question, once reassigned. Only the required fields are there for a user who may not read it."""

    def get_fields(self) -> dict[str, Any]:
        return _requiring_only(PendingReceipt, super().get_fields())


class RunReceipt(Output):
    """All that a verb tells a user who may act on a run, but may not read it."""

    id = UUIDField()
    graph = CharField()
    thread = CharField()
    fork_label = CharField()
    status = Choice(*_RUN_STATUS)


class Run(RunReceipt):
    """One walk through a graph."""

    reason = CharField()
    error = CharField()
    head = UUIDField(source="head_id", allow_null=True)
    parent = UUIDField(source="parent_id", allow_null=True)  # type: ignore[assignment]
    spent = Amount()
    started_by = Username(allow_null=True)
    priority = IntegerField()
    lane = CharField()
    about = CharField(help_text="The names of the rows that it is about.")
    created_at = Moment()
    ended_at = Moment(allow_null=True)
    erased_at = Moment(allow_null=True)
    erased_by = CharField(help_text="A username. Empty if the application erased it, or nobody has.")


class HeadState(Values):
    def to_representation(self, value: models.Run) -> dict[str, Any]:
        return self.shown(value.graph, value.head._plain_state()) if value.head else {}


class Ids(ListField):
    child = UUIDField()

    def to_representation(self, data: Any) -> list[Any]:
        return super().to_representation(data.order_by("batch", "position").values_list("pk", flat=True))


class RunDetail(Run):
    state = HeadState(source="*")
    next = ListField(child=CharField())
    pending = Question(many=True)
    children = Ids()


class RunResult(RunDetail):
    """A run, after a verb. Only the required fields are there for a user who may not read it."""

    short_of_people = ListField(
        child=CharField(),
        help_text="After an edit or a fork: the paths of the reviews that bar you, and that too few others can answer.",
    )

    def get_fields(self) -> dict[str, Any]:
        return _requiring_only(RunReceipt, super().get_fields())


def _requiring_only(receipt: type[Output], fields: dict[str, Any]) -> dict[str, Any]:
    for name, field in fields.items():
        field.required = name in receipt._declared_fields
    return fields


class Checkpoint(Output):
    id = UUIDField()
    run = UUIDField(source="run_id")
    parent = UUIDField(source="parent_id", allow_null=True)  # type: ignore[assignment]
    kind = Choice("CheckpointKind", models.Checkpoint.Kind.values)
    node = CharField()
    path = CharField()
    next = ListField(child=CharField())
    update = Update(source="*")  # type: ignore[assignment]
    created_at = Moment()
    duration = FloatField(source="seconds", help_text="In seconds.")


class CheckpointDetail(Checkpoint):
    state = State(source="*")


class Tag(Output):
    graph = CharField()
    thread = CharField()
    version = IntegerField()
    outcome = Choice(*_RUN_STATUS)
    error = CharField()
    run = UUIDField(source="run_id")
    checkpoint = UUIDField(source="checkpoint_id")
    created_at = Moment()


class Data(Json):
    def to_representation(self, value: Any) -> Any:
        return value._revealed if self.context.get("reads_secrets") else value.data


class Event(Output):
    seq = IntegerField()
    run = UUIDField(source="run_id")
    kind = CharField()
    node = CharField()
    path = CharField()
    attempt = IntegerField()
    type = CharField()
    data = Data(source="*", allow_null=True)  # type: ignore[assignment]
    created_at = Moment()


@lru_cache(maxsize=256)
def schema_of(plan: Plan, keys: tuple[str, ...]) -> dict[str, Any]:
    return plan.codec.schema(keys)
