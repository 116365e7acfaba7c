"""Verifiers decide which draft tokens are accepted."""

from headlong.core.method import Method
from headlong.speculative.verifiers.block import BlockVerifier, MultiPathBlockVerifier
from headlong.speculative.verifiers.exact import ExactMatch
from headlong.speculative.verifiers.rapid import Rapid
from headlong.speculative.verifiers.rejection import RecursiveRejection, Rejection
from headlong.speculative.verifiers.relaxed import EntropyAware, Fuzzy, Grouped, NearBest

METHODS: list[type[Method]] = [
    ExactMatch,
    Rejection,
    RecursiveRejection,
    BlockVerifier,
    MultiPathBlockVerifier,
    NearBest,
    Fuzzy,
    EntropyAware,
    Grouped,
    Rapid,
]
