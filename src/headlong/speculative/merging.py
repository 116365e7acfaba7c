"""Several chains of guesses as one tree."""

from collections.abc import Sequence

from headlong.core.draft import ROOT, Distribution, Draft, Origin


def merged(
    paths: Sequence[Sequence[int]],
    origin: Origin,
    distributions: Sequence[Sequence[Distribution]] | None = None,
) -> Draft:
    """Paths share their nodes for as long as they agree, and siblings keep their paths' order.

    `distributions`, if given, has one for each token of each path.
    """
    nodes: dict[tuple[int, int], int] = {}
    drawn_from = []
    for number, path in enumerate(paths):
        node = ROOT
        for depth, token in enumerate(path):
            if distributions is not None and (node, token) not in nodes:
                drawn_from.append(distributions[number][depth])
            node = nodes.setdefault((node, token), len(nodes))
    return Draft(
        [token for _, token in nodes],
        [parent for parent, _ in nodes],
        [origin] * len(nodes),
        distributions=None if distributions is None else drawn_from,
    )
