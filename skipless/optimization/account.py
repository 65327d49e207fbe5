"""What a search did, as report.json holds it: each candidate's figures, and each skip's fate with the reason."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from skipless.optimization.forecast import Candidate
from skipless.optimization.paying import needs
from skipless.optimization.search import Search


def account(search: Search, best: Candidate) -> dict[str, Any]:
    def figures(candidate: Candidate) -> dict[str, Any]:
        point, proposal = search.point(candidate), candidate.proposal
        return {
            "title": candidate.title,
            "skips_removed": proposal.removed,
            "blocks_narrowed": proposal.narrowed,
            "weight_levels": candidate.option.coarseness.levels,
            "gelu": candidate.has_gelu,
            **{name: getattr(point, name) for name in ("sram_kib", "cycles", "flash_kib")},
            "loss": search.allowance.loss(point.strain),
            "within_limit": point.strain <= 1,
            "confirmed": candidate.measured is not None,
            "estimate": asdict(candidate.option.estimate),
        }

    keeping = [each for each in search.candidates if not each.proposal.removed]
    excess = {each: search.goal.excess(search.point(each)) for each in keeping}
    fitting = [each for each in keeping if each.measured and excess[each] <= 1]
    rival = search.best(fitting) if fitting else min(keeping, key=excess.__getitem__)
    roles = {"original": search.original, "rival": rival, "delivered": best}
    return {
        "minimize": "cycles" if search.goal.fastest else "sram",
        "allowed_loss": search.allowance.loss(1),
        **{role: figures(candidate) for role, candidate in roles.items()},
        "candidates": list(map(figures, search.candidates)),
        "skips": [dict(zip(("block", "fate", "why"), each, strict=True)) for each in _fates(search, best)],
    }


def _fates(search: Search, best: Candidate) -> Iterator[tuple[str, str, str]]:
    teacher, plans = search.teacher, {path: each for each in best.plan for path in each.paths}
    peak = search.point(best).sram_kib
    for path, kib in needs(search.model).items():
        block_plan, name, held = plans.get(path), teacher.names[path], f"it needs about {kib:,.0f} KiB with its skip"
        gain = f"{held}, more than the result's peak" if kib > peak else "that saves cycles at little loss"
        if path in best.proposal.deleted:
            yield name, "block deleted", gain
        elif block_plan is not None and not block_plan.keeps_skip:
            merged = f"merged with {', '.join(teacher.names[other] for other in block_plan.paths if other != path)}"
            yield (
                name,
                "folded exactly" if block_plan.exact else merged if block_plan.paths[1:] else "skip removed",
                gain,
            )
        else:
            costly = path in search.removable and kib > 0.9 * peak
            why = (
                "removing it would cost more accuracy or cycles than it saves" if costly else f"{held}, within the peak"
            )
            yield name, "skip kept" if block_plan is None else "skip kept, block narrowed", why
    for name, why in teacher.kept:
        yield name, "skip kept", why
