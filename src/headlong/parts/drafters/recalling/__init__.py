"""Drafters that recall what followed the same tokens before."""

from headlong.parts.drafters.recalling.backing_off import BackingOff
from headlong.parts.drafters.recalling.grafting import Graft
from headlong.parts.drafters.recalling.longest_suffix import LongestSuffix
from headlong.parts.drafters.recalling.recycling import Recycle
from headlong.parts.drafters.recalling.tree_search import TrigramSearch
from headlong.parts.method import Method

METHODS: list[type[Method]] = [Recycle, LongestSuffix, BackingOff, TrigramSearch, Graft]
