"""How a diffusion model's masks are filled: a commit rule, a score, a cache policy, stop rules."""

from headlong.core.method import Method
from headlong.diffusion import branches, caches, commits, stops, verifying
from headlong.diffusion.anchoring import SuffixAnchor
from headlong.diffusion.filtering import Filtered
from headlong.diffusion.revision import Revising
from headlong.diffusion.self_speculation import SelfSpeculation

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
