"""The precisions in which a model's weights, and its KV cache, can be held."""

from typing import Literal, TypeAlias, get_args

Precision: TypeAlias = Literal["full", "bfloat16", "int8", "int4"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
CachePrecision: TypeAlias = Literal["full", "bfloat16", "int8"]
CACHE_PRECISIONS: tuple[CachePrecision, ...] = get_args(CachePrecision)
