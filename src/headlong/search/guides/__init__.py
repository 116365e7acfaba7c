"""Guides: logits processors that may run further models, or the target on another prompt."""

from headlong.core.method import Method
from headlong.search.guides import contrast, repetition, safety
from headlong.search.guides.anchor import Anchored
from headlong.search.guides.character_ban import CharacterBan
from headlong.search.guides.layers import ConfidentLayer
from headlong.search.guides.reward import RewardGuide
from headlong.search.guides.sketch import SketchGuide
from headlong.search.guides.truncation import Bregman

METHODS: list[type[Method]] = [
    contrast.Contrastive,
    contrast.Instructive,
    Anchored,
    repetition.AntiModel,
    repetition.Momentum,
    ConfidentLayer,
    Bregman,
    RewardGuide,
    safety.SelfChecking,
    safety.SafeSecond,
    CharacterBan,
    SketchGuide,
]
