"""Rules that reshape the choice of each token."""

from headlong.parts.guides import contrast, repetition, safety
from headlong.parts.guides.anchor import Anchored
from headlong.parts.guides.banning import Banning
from headlong.parts.guides.layers import ConfidentLayer
from headlong.parts.guides.rewarding import Rewarding
from headlong.parts.guides.sketching import Sketching
from headlong.parts.guides.truncation import Bregman
from headlong.parts.method import Method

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
