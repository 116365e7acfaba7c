"""Ways to look for a better answer than the likeliest token at each step gives."""

from headlong.parts.method import Method
from headlong.parts.searches import beam, selecting, steps
from headlong.parts.searches.best_first import BestFirst
from headlong.parts.searches.evenness import Even
from headlong.parts.searches.evidence import Evidence
from headlong.parts.searches.foresight import Foresight
from headlong.parts.searches.keyphrases import Keyphrases
from headlong.parts.searches.lattice import Lattice
from headlong.parts.searches.particles import Particles
from headlong.parts.searches.phrases import Allocating
from headlong.parts.searches.superposed import Superposed

METHODS: list[type[Method]] = [
    beam.BeamSearch,
    beam.Patient,
    BestFirst,
    Even,
    Allocating,
    Lattice,
    Superposed,
    selecting.FirstFinish,
    selecting.BestOfN,
    selecting.Blockwise,
    selecting.WorstCase,
    Foresight,
    Particles,
    Keyphrases,
    steps.RewardedSteps,
    steps.ParaphrasedSteps,
    Evidence,
]
