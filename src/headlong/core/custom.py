"""What users derive their own guides and drafters from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """A position in an answer. It may follow draft tokens that will be rejected."""

    prompt: str
    """The prompt's text; of a chat, the last message."""
    token_ids: tuple[int, ...]
    """The answer so far."""
    encode: Callable[[str], list[int]] = field(repr=False)
    decode: Callable[[Sequence[int]], str] = field(repr=False)

    @property
    def text(self) -> str:
        return self.decode(self.token_ids)


class Guide(ABC):
    """Changes which token comes next.

    It is also called for draft tokens, and for one position more than once. So its result must
    depend on its arguments alone, or drafting could change the answer.
    """

    @abstractmethod
    def adjust(self, logits: "npt.NDArray[np.float32]", context: Context) -> "npt.NDArray[Any]":
        """The new logits. It may change the given ones; minus infinity bans a token."""


class Drafter(ABC):
    """Proposes the answer's next tokens. Nothing that it returns can change the answer."""

    @abstractmethod
    def guess(self, context: Context) -> str | Sequence[int]:
        """The next tokens, as text or as ids. It may be empty."""
