"""How a diffusion model's masks are filled: a commit rule, a score, a cache policy, stop rules."""

from headlong.core.method import Method
from headlong.diffusion import branches, caches, commits, stops, verification
from headlong.diffusion.filtering import Learn2PD
from headlong.diffusion.revision import Cover
from headlong.diffusion.self_speculation import SelfSpeculation
from headlong.diffusion.suffix_anchor import SuffixAnchor

METHODS: list[type[Method]] = [
    commits.Stepwise,
    SelfSpeculation,
    commits.TopK,
    commits.Threshold,
    commits.Factor,
    commits.Frechet,
    commits.LocalLeap,
    Learn2PD,
    branches.Lopa,
    branches.ExploreThenExploit,
    Cover,
    verification.S2D2,
    verification.AdaptiveParallel,
    SuffixAnchor,
    caches.PrefixCachePolicy,
    caches.DualCachePolicy,
    caches.WindowCachePolicy,
    stops.EarlyExit,
    stops.EndOfText,
]
