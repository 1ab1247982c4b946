"""The query that a model writes. It is data only: no part of it reaches the database as SQL."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError

from agentflow.agents.schemas import explain
from agentflow.errors import AgentflowError

MAX_QUERY_CHARACTERS = 10_000

Scalar = str | bool | int | float
Operator = Literal["eq", "ne", "lt", "lte", "gt", "gte", "in", "contains", "starts_with", "ends_with", "is_null"]


class InvalidQuery(AgentflowError):
    """A query that cannot be run. The message is written for the model, and names nothing that is hidden."""


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Comparison(Part):
    field: str
    op: Operator
    value: Scalar | list[Scalar] = Field(description="A list for `in`; true or false for `is_null`; ISO 8601 dates.")


class And(Part):
    conditions: list["Condition"] = Field(alias="and", min_length=1)


class Or(Part):
    conditions: list["Condition"] = Field(alias="or", min_length=1)


class Not(Part):
    condition: "Condition" = Field(alias="not")


class Some(Part):
    """True when one related row meets the whole of `where`, whose fields are those of the related row."""

    relation: str = Field(alias="any")
    where: "Condition | None" = None


def _shape_of(condition: Any) -> str | None:
    if isinstance(condition, dict):
        return next((key for key in ("and", "or", "not", "any") if key in condition), "field")
    shapes: dict[Any, str] = {And: "and", Or: "or", Not: "not", Some: "any", Comparison: "field"}
    return shapes.get(type(condition))


Condition = Annotated[
    Annotated[Comparison, Tag("field")]
    | Annotated[And, Tag("and")]
    | Annotated[Or, Tag("or")]
    | Annotated[Not, Tag("not")]
    | Annotated[Some, Tag("any")],
    Discriminator(
        _shape_of,
        custom_error_type="condition",
        custom_error_message="A condition is an object with `field`, `and`, `or`, `not` or `any`",
    ),
]


class Period(Part):
    """Groups by the start of a period. The column is named like `created_at__month`."""

    field: str
    by: Literal["year", "quarter", "month", "week", "day", "hour"]


class Aggregate(Part):
    name: str = Field(min_length=1, description="The column's name, for `having` and `order_by`.")
    function: Literal["count", "count_distinct", "sum", "avg", "min", "max"]
    field: str | None = Field(None, description="Leave it out to count the source's rows.")
    where: Condition | None = Field(None, description="Narrows the rows of this aggregate alone.")


class Query(Part):
    source: str
    select: list[str] = Field([], description="Columns of a plain listing. Not with `group_by` or `aggregates`.")
    where: Condition | None = None
    group_by: list[str | Period] = []
    aggregates: list[Aggregate] = []
    having: Condition | None = Field(None, description="A condition on the aggregates' names.")
    order_by: list[str] = Field([], description="Names, with a leading - for descending.")
    limit: int | None = Field(None, ge=1)


def parse(text: str) -> Query:
    if len(text) > MAX_QUERY_CHARACTERS:
        raise InvalidQuery(f"The query is longer than {MAX_QUERY_CHARACTERS:,} characters. Write a simpler one.")
    try:
        return Query.model_validate_json(text)
    except ValidationError as error:
        raise InvalidQuery(explain(error)) from None
