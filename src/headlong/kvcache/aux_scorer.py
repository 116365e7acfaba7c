"""A second model's logits, or a second prompt's, along the paths of an answer."""

from collections.abc import Iterable, Sequence

from headlong.core.batch import Floats, Scores, Steps
from headlong.kvcache.token_tree import Path, TokenTree


class AuxScorer:
    """Another model's logits, or another prompt's, for the paths that the answer tries."""

    def __init__(self, tree: TokenTree) -> None:
        self.tree = tree
        # A back end has only its last pass's logits at hand.
        self._logits: dict[Path, Floats] = {}

    def score(self, paths: Iterable[Path]) -> Steps[None]:
        missing = [path for path in paths if path not in self._logits]
        yield from self.tree.score(missing)
        for path in missing:
            scores, row = self.tree.row(path)
            self._logits[path] = scores.logits(row)

    def logits(self, path: Path) -> Floats:
        return self._logits[path].copy()

    def scores(self, path: Path) -> tuple[Scores, int]:
        return self.tree.row(path)

    def keep(self, paths: Sequence[Path]) -> None:
        self.tree.keep(paths)
        self._logits = {
            path: logits
            for path, logits in self._logits.items()
            if any(path[: len(kept)] == kept for kept in paths)
        }
