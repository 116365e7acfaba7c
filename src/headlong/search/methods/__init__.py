"""Ways to look for a better answer than the likeliest token at each step gives."""

from headlong.core.method import Method
from headlong.search.methods import beam, best_of_n, steps
from headlong.search.methods.best_first import BestFirst
from headlong.search.methods.constrained_beam import Allocating
from headlong.search.methods.keyphrases import Keyphrases
from headlong.search.methods.lattice import Lattice
from headlong.search.methods.particles import Particles
from headlong.search.methods.phi import Foresight
from headlong.search.methods.quoting import Evidence
from headlong.search.methods.superposed import Superposed
from headlong.search.methods.uniform_density import Even

METHODS: list[type[Method]] = [
    beam.BeamSearch,
    beam.Patient,
    BestFirst,
    Even,
    Allocating,
    Lattice,
    Superposed,
    best_of_n.FirstFinish,
    best_of_n.BestOfN,
    best_of_n.Blockwise,
    best_of_n.WorstCase,
    Foresight,
    Particles,
    Keyphrases,
    steps.RewardedSteps,
    steps.ParaphrasedSteps,
    Evidence,
]
