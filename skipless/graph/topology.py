"""What a skip is, in any graph: torch.fx's and ONNX's are both read through this."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

# "spatial" is a convolution that reads more than one pixel, and so linear too.
type Kind = Literal["add", "concatenate", "linear", "spatial", "other"]
type Sources[N] = Callable[[N], Sequence[N]]


@dataclass(frozen=True)
class SkipPaths[N]:
    fork: N
    join: N
    branch: list[N]  # In order, after the fork and before the join.
    shortcut: list[N]
    adds: bool  # Else it concatenates.


def find_forks[N: Hashable](nodes: Iterable[N], sources: Sources[N]) -> dict[N, N]:
    """For each node, in order, the last one that all paths to it pass through. Among two inputs there is none."""
    order = {node: position for position, node in enumerate(nodes)}
    dominators: dict[N, N] = {}
    for node in order:
        frontier = set(sources(node))
        while len(frontier) > 1 and (latest := max(frontier, key=order.__getitem__)) in dominators:
            frontier = (frontier - {latest}) | {dominators[latest]}
        if len(frontier) == 1:
            dominators[node] = frontier.pop()
    return dominators


def nodes_between[N: Hashable](fork: N, end: N, sources: Sources[N]) -> set[N]:
    found: set[N] = set()
    waiting = [end]
    while waiting:
        if (node := waiting.pop()) != fork and node not in found:
            found.add(node)
            waiting += sources(node)
    return found


def find_skip_paths[N: Hashable](
    nodes: Iterable[N], forks: dict[N, N], sources: Sources[N], kind: Callable[[N], Kind]
) -> list[SkipPaths[N]]:
    """The adds with one linear path, and outside those, the concatenations of a tensor and what is made from it."""
    order = {node: position for position, node in enumerate(nodes)}

    def path(fork: N, end: N) -> list[N]:
        return sorted(nodes_between(fork, end, sources), key=order.__getitem__)

    def is_linear(path: list[N]) -> bool:
        return all(kind(node) not in ("add", "other") for node in path)

    skips = []
    for join, fork in forks.items():
        if len(sources(join)) == 2 and kind(join) == "add":
            paths = (path(fork, end) for end in sources(join))
            shortcut, branch = sorted(
                paths, key=lambda each: (not is_linear(each), "spatial" in map(kind, each), len(each))
            )
            skips += [SkipPaths(fork, join, branch, shortcut, True)] if is_linear(shortcut) else []
        elif len(sources(join)) > 1 and kind(join) == "concatenate" and fork in sources(join):
            branch = path(fork, join)[:-1]
            skips += [] if is_linear(branch) else [SkipPaths(fork, join, branch, [], False)]
    within = {node for skip in skips if skip.adds for node in (*skip.branch, *skip.shortcut)}
    return [skip for skip in skips if skip.adds or skip.join not in within]
