"""Approximations of the target itself, for long prompts and answers. Each changes the output."""

from headlong.approximations.kv_adaquant import KVAdaQuant
from headlong.approximations.leank import LeanK
from headlong.approximations.scap import Scap
from headlong.approximations.scope import Scope
from headlong.approximations.specpv import SpecPV
from headlong.core.method import Method

METHODS: list[type[Method]] = [KVAdaQuant, Scope, LeanK, SpecPV, Scap]
