"""A user's own guide."""

from dataclasses import dataclass

import numpy as np

from headlong.core import custom
from headlong.core.batch import Floats
from headlong.core.errors import HeadlongError
from headlong.kvcache.token_tree import Path
from headlong.search.context import RequestContext
from headlong.search.guides.base import Adjust, GuideMethod


@dataclass(frozen=True)
class CustomGuide(GuideMethod):
    name = "own"

    guide: custom.Guide

    def start(self, context: RequestContext) -> Adjust:
        def adjust(logits: Floats, path: Path) -> Floats:
            new = self.guide.adjust(logits, context.user_context(path))
            fits = isinstance(new, np.ndarray) and new.shape == logits.shape
            # A comparison with NaN is false too.
            if not (fits and new.dtype.kind == "f" and new.max() <= np.finfo(np.float32).max):
                raise HeadlongError(
                    f"{type(self.guide).__name__}.adjust must return an array of {len(logits)} "
                    "floats, without NaN or plus infinity."
                )
            return new.astype(np.float32)

        return adjust
