"""One size of student: its start, its training and its checkpoint."""

import copy
import itertools
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from skipless.checkpoint.progress import read_progress, write_progress
from skipless.data.images import Images
from skipless.graph.anatomy import Anatomy
from skipless.methods.calibration import calibration_batches
from skipless.methods.dirac_start import dirac_student
from skipless.methods.plan import as_stored, blank_student, from_stored
from skipless.methods.residual_distillation import ResidualDistillation
from skipless.methods.warm_start import best_warm_start
from skipless.scores import Comparison, compare, divergence
from skipless.training import regimes
from skipless.training.clock import Allowance, Clock, Spent
from skipless.training.console import progress_bar, say
from skipless.training.feed import Feed
from skipless.training.fit import fit
from skipless.training.hardware import logits_of, placed
from skipless.training.optimiser import StandardisedMuon
from skipless.training.probe import probe_step_size
from skipless.training.run_folder import Run


@dataclass(frozen=True)
class Lesson:
    """What all the students of a run share."""

    anatomy: Anatomy
    init: str
    feed: Feed
    choose: Images
    answers: Tensor  # The teacher's logits on `choose`.
    run: Run
    seed: int


class Student:
    """Everything that `--resume` needs is in `state`, which is written as one file."""

    def __init__(self, lesson: Lesson, budget: float) -> None:
        self.lesson, self.budget, self.title = lesson, budget, f"Student at {budget:g}×"
        self.path = lesson.run.checkpoint(f"student-{budget:g}.pt")
        self.state: dict[str, Any] = read_progress(self.path) or {"spent": asdict(Spent()), "candidates": []}

    @property
    def spent(self) -> Spent:
        return Spent(**self.state["spent"])

    @property
    def score(self) -> Comparison | None:
        """Of the best weights so far, on the images for choosing."""
        return Comparison(**self.state["best"]["score"]) if "best" in self.state else None

    def best(self) -> nn.Module:
        method, trained = self._rebuilt()
        return method.convert(trained["network"])

    def learn(self, share: float, elsewhere: Spent) -> None:
        """Start if need be, then train on `share` of what is left of the run's allowance."""
        allowance = self.lesson.run.allowance
        if self.state.get("finished") == asdict(allowance):
            return
        torch.manual_seed(self.lesson.seed + self.spent.steps)
        if "best" not in self.state:
            self._start()
        start = Spent(**self.state["live"]["start"]) if "live" in self.state else self.spent
        left = allowance.amount - (elsewhere + start).of(allowance)
        end = replace(allowance, amount=start.of(allowance) + share * left)
        if "live" in self.state or left > 0.01 * allowance.amount:
            self._train(start, end)
        self.state.pop("live", None)
        self._save(finished=asdict(allowance))

    def _start(self) -> None:
        anatomy = self.lesson.anatomy
        if self.lesson.init == "dirac":
            network = dirac_student(anatomy)
        else:
            with progress_bar(f"{self.title}, warm start") as show:
                batches = calibration_batches(anatomy, self.lesson.feed.calibration())
                plan, network = best_warm_start(anatomy, self.budget, batches, show)
            self.state["plan"] = as_stored(plan)
        self._offer(self._with_method(network)[1], "untrained")
        self._save()

    def _train(self, start: Spent, end: Allowance) -> None:
        method, trained = self._rebuilt()
        network, feed, live = trained["network"], self.lesson.feed, self.state.get("live")
        clock = Clock(self.spent, start, end)
        if self.lesson.init == "dirac":
            regime = regimes.published(trained.named_parameters(), feed.images.small, feed.batch_size)
        else:
            lr = live["lr"] if live else probe_step_size(network, method, feed, clock)
            optimiser = StandardisedMuon(network, (x for x, _ in itertools.islice(feed, 4)), lr)
            regime = regimes.Regime(optimiser, lr, regimes.warm_up_and_decay, uses_labels=False, train_mode=False)
            held = {parameter for group in optimiser.param_groups for parameter in group["params"]}
            for parameter in network.parameters():
                parameter.requires_grad_(parameter in held)
        if live:
            trained.load_state_dict(live["weights"])
            regime.optimiser.load_state_dict(live["optimiser"])
        else:
            clock.start = clock.spent

        def save() -> None:
            weights = {"weights": trained.state_dict(), "optimiser": regime.optimiser.state_dict()}
            self._save(spent=asdict(clock.spent), live={"start": asdict(clock.start), "lr": regime.lr, **weights})

        finite = fit(f"{self.title}, training", network, regime, feed, clock, save, method)
        self.state["spent"] = asdict(clock.spent)
        if not finite:
            say(f"{self.title}: the loss stopped being finite, so the earlier weights stay.")
            return
        before = self.state["best"]["weights"]
        self._offer(trained, f"after {clock.spent.epochs:.1f} epochs at step size {regime.lr:.1e}")
        if self.lesson.init == "teacher":
            # Over a few hundred steps, noise can outweigh what was learnt; half the way has a quarter of its harm.
            with torch.no_grad():
                for name, parameter in trained.named_parameters():
                    parameter.lerp_(before[name].to(parameter), 0.5)
            self._offer(trained, "averaged with its start")

    def _offer(self, trained: nn.ModuleDict, when: str) -> None:
        """Keep these weights if they follow the teacher more closely than the best so far."""
        logits, labels = logits_of(trained["network"], self.lesson.choose)
        score = compare(self.lesson.answers, logits, labels)
        distance = divergence(logits, self.lesson.answers).nan_to_num(1e9).item()
        figures = f"{score.agreement:.1f}% agreement and divergence {distance:.3g} on {score.images} held-out images"
        say(f"{self.title}, {when}: {figures}.")
        self.state["candidates"].append(
            {
                "budget": self.budget,
                "weights": when,
                "divergence": distance,
                "drop": score.drop,
                "agreement": score.agreement,
            }
        )
        if "best" not in self.state or distance < self.state["best"]["divergence"]:
            weights = copy.deepcopy(trained.state_dict())
            self.state["best"] = {"weights": weights, "score": asdict(score), "divergence": distance}

    def _rebuilt(self) -> tuple[ResidualDistillation, nn.ModuleDict]:
        anatomy = self.lesson.anatomy
        plan = from_stored(self.state.get("plan", []))
        method, trained = self._with_method(blank_student(anatomy, plan) if plan else dirac_student(anatomy))
        trained.load_state_dict(self.state["best"]["weights"])
        return method, trained

    def _with_method(self, network: nn.Module) -> tuple[ResidualDistillation, nn.ModuleDict]:
        method = ResidualDistillation(init=self.lesson.init)
        method.logits = True
        method.attach(self.lesson.anatomy, network)
        return method, nn.ModuleDict({"network": placed(network), "extras": placed(method.extras)})

    def _save(self, **changes: Any) -> None:
        self.state |= changes
        write_progress(self.path, self.state)
