"""Rules that reshape the choice of each token."""

from headlong.core.method import Method
from headlong.search.guides import contrast, repetition, safety
from headlong.search.guides.anchor import Anchored
from headlong.search.guides.banning import Banning
from headlong.search.guides.layers import ConfidentLayer
from headlong.search.guides.rewarding import Rewarding
from headlong.search.guides.sketching import Sketching
from headlong.search.guides.truncation import Bregman

METHODS: list[type[Method]] = [
    contrast.Contrastive,
    contrast.Instructive,
    Anchored,
    repetition.AntiModel,
    repetition.Momentum,
    ConfidentLayer,
    Bregman,
    Rewarding,
    safety.SelfChecking,
    safety.SafeSecond,
    Banning,
    Sketching,
]
