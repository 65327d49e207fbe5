"""Finding the cheapest student that stays within the limit."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from skipless.compress.ratios import cheapest
from skipless.training.clock import Elapsed
from skipless.training.console import say
from skipless.training.loop import Curve
from skipless.training.student import SearchContext, Student

FIRST_SHARE = 0.6  # Of what is left of the duration, for each size but the last.


@dataclass
class Outcome:
    network: nn.Module | None  # None: no student will do.
    spent: Elapsed = field(default_factory=Elapsed)
    candidates: list[dict[str, Any]] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=dict)
    start_seconds: float = 0.0
    plan: list[dict[str, Any]] = field(default_factory=list)


def search(lesson: SearchContext, budgets: list[float], max_drop: float, must_choose: bool) -> Outcome:
    """The cheapest size that is within `max_drop`; failing that, with `must_choose`, the last."""
    students = {budget: Student(lesson, budget) for budget in budgets}

    def passes(budget: float) -> bool:
        student, last = students[budget], budget == budgets[-1]
        elsewhere = sum((other.spent for other in students.values() if other is not student), Elapsed())
        student.learn(1.0 if last else FIRST_SHARE, elsewhere)
        assert student.score is not None
        if (last and must_choose) or student.score.drop_upper_bound <= max_drop:
            return True
        say(f"{student.title} may lose {student.score.drop_upper_bound:.1f} points, more than {max_drop:g}.")
        return False

    # Training time is best spent on the cheap sizes, in turn; untrained ones can be bisected.
    chosen = next(filter(passes, budgets), None) if lesson.run.duration.amount else cheapest(budgets, passes)
    states = [student.state for student in students.values()]
    return Outcome(
        None if chosen is None else students[chosen].best(),
        sum((student.spent for student in students.values()), Elapsed()),
        [tried for state in states for tried in state["candidates"]],
        {student.title: student.state["curve"] for student in students.values() if student.state.get("curve")},
        sum(state.get("start_seconds", 0.0) for state in states),
        [] if chosen is None else students[chosen].state.get("layout", {}).get("plan", []),
    )
