"""Ways to look for a better answer than the likeliest token at each step gives."""

from headlong.core.method import Method
from headlong.search.methods import beam, best_of_n, reasoning_steps
from headlong.search.methods.best_first import BestFirst
from headlong.search.methods.constrained_beam import DynamicBeamAllocation
from headlong.search.methods.keyphrases import Keyphrases
from headlong.search.methods.lattice import LatticeSearch
from headlong.search.methods.phi import PhiDecoding
from headlong.search.methods.quoting import Cfic
from headlong.search.methods.smc import SequentialMonteCarlo
from headlong.search.methods.superposed import Superposed
from headlong.search.methods.uniform_density import UidBeamSearch

METHODS: list[type[Method]] = [
    beam.BeamSearch,
    beam.PatientBeamSearch,
    BestFirst,
    UidBeamSearch,
    DynamicBeamAllocation,
    LatticeSearch,
    Superposed,
    best_of_n.FirstFinish,
    best_of_n.BestOfN,
    best_of_n.Blockwise,
    best_of_n.WorstCase,
    PhiDecoding,
    SequentialMonteCarlo,
    Keyphrases,
    reasoning_steps.RewardedSteps,
    reasoning_steps.ParaphrasedSteps,
    Cfic,
]
