"""Counts what attempts cost, against the budgets of a run and of its ancestors."""

from decimal import Decimal
from typing import Any

from agentflow.engine.state import compatibility, loading, reviews
from agentflow.engine.state.reviews import Question
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints
from agentflow.engine.tree.transaction import Tree, fenced
from agentflow.engine.waits import parking, questions
from agentflow.errors import BudgetExceeded
from agentflow.graph.terms import Terms
from agentflow.models import PendingResponse, Run


def charge(tree: Tree, run: Run, amount: Decimal, visit: int) -> None:
    for payer in (run, *tree.ancestors(run)):
        tree.set(payer, spent=payer.spent + amount)
    if run.visit == visit:
        checkpoints.remember(tree, run, cost=str(visit_cost(run) + amount))


def visit_cost(run: Run) -> Decimal:
    return Decimal(run._memo.cost)


def reserve(visit: Visit, estimate: Decimal) -> Visit:
    """Charges an attempt's estimate before it starts. If a budget cannot cover it, the run fails or waits."""
    with fenced(visit.run) as (tree, run):
        line = (run, *tree.ancestors(run))
        owner = next((one for one in line if one.budget is not None and one.spent + estimate > one.budget), None)
        if owner is None:
            charge(tree, run, estimate, run.visit)
            return visit.on(run)
        question = _question(owner)
        if question is None:
            raise BudgetExceeded(
                f"The next attempt, estimated at {_plain(estimate)}, would pass the budget of {_plain(owner.budget)}, "
                f"of which {_plain(owner.spent)} is spent. Retry the run with a larger budget."
            )
        if PendingResponse.objects.filter(root=run.root_id, status="open", kind="budget").exists():
            checkpoints.remember(tree, run, sharing=True)  # one question, and one grant, for all the branches
            parking.park(tree, run, Run.Wait.BUDGET, parking.SHARED_BUDGET)
        else:
            checkpoints.remember(tree, run, grant=[str(owner.pk), str(_limit(owner))])
            spent = f"Spent {_plain(owner.spent)} of {_plain(owner.budget)}. Approving allows {_limit(owner)} more."
            question.description = "\n\n".join(filter(None, (question.description, spent)))
            questions.ask(tree, run, question)
    return visit.on(run)


def _given_at_start(owner: Run) -> dict[str, Any]:
    return owner._options.budget if owner.parent_id is None else {}


def _limit(owner: Run) -> str:
    budget = compatibility.plan_for(owner, place=False).budget
    return _plain(_given_at_start(owner).get("limit", budget.limit if budget else owner.budget))


def _question(owner: Run) -> Question | None:
    if frozen := _given_at_start(owner).get("ask"):
        return Question(**{**frozen, "terms": Terms(**frozen["terms"])})
    plan = compatibility.plan_for(owner, place=False)
    if plan.budget is None or plan.budget.ask is None:
        return None
    visit = Visit(owner, plan, loading.load(owner.head_id, owner))
    return reviews.compose(visit, plan.budget.ask, "budget", "budget")


def grant(tree: Tree, run: Run) -> None:
    pk, amount = run._memo.grant or ("", "0")
    for owner in (run, *tree.ancestors(run)):
        if str(owner.pk) == pk and owner.budget is not None:
            tree.set(owner, budget=owner.budget + Decimal(amount))


def _plain(amount: Any) -> str:
    return f"{Decimal(amount).normalize():f}"
