"""How a diffusion model's masks are filled: a commit rule, a score, a cache policy, stop rules."""

from headlong.parts.method import Method
from headlong.parts.unmasking import branches, caches, commits, stops, verifying
from headlong.parts.unmasking.anchoring import SuffixAnchor
from headlong.parts.unmasking.filtering import Filtered
from headlong.parts.unmasking.revision import Revising
from headlong.parts.unmasking.self_speculation import SelfSpeculation

METHODS: list[type[Method]] = [
    commits.Stepwise,
    SelfSpeculation,
    commits.Several,
    commits.Threshold,
    commits.Factor,
    commits.Profile,
    commits.Leaping,
    Filtered,
    branches.Branching,
    branches.Exploring,
    Revising,
    verifying.BlockOfOne,
    verifying.Judged,
    SuffixAnchor,
    caches.PrefixCache,
    caches.DualCache,
    caches.Window,
    stops.EarlyExit,
    stops.EndOfText,
]
