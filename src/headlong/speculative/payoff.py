"""Whether a source of drafts saves more time than it takes, and how long it rests if not."""

from statistics import median_low

# A source that never pays may take this share of the time, to show that it still does not.
_ALLOWANCE = 0.0025
# In plain passes. Older gains and losses are forgotten, so that a change of workload shows.
_MAX_BALANCE, _MAX_DEBT = 64.0, 16.0
# It is asked so many times, at first and after each rest, whatever it loses.
_TRIAL_ROUNDS = 32
# Timed rounds are settled after this many tokens, and this many more for each pass in the balance.
_SPELL_TOKENS, _SPELL_GROWTH = 64, 4
# The first few plain passes bring the target's weights back into the processor's cache.
_PROBE_PASSES = 6
# The most by which the cost curve is taken to overstate a plain pass: in seconds, which is ample to
# refill a cache, and as a share. A gain that outlasts this needs no plain passes as proof.
_DOUBT_SECONDS, _DOUBT_SHARE = 0.004, 0.5
# A round that loses more passes than this has met a stall, which says nothing of the next.
_MAX_LOSS = 4.0


class Payoff:
    """A token bucket of plain passes: savings fill it, costs drain it, and in debt a source rests.

    Rounds that run a draft model are judged by the clock, against plain passes run for the
    purpose. The cost curve will not do: it learns from passes between which the draft model has
    evicted the target's weights.
    """

    def __init__(self) -> None:
        self.resting = False
        # Whether the next passes should go without drafts, and be given to `time_plain`.
        self.probing = False
        self._balance = 0.0
        self._trial = _TRIAL_ROUNDS
        # Of the timed rounds that are not yet settled.
        self._seconds, self._tokens = 0.0, 0
        self._plain_seconds: list[float] = []

    def add(self, saved: float, tokens: int) -> None:
        """It saved this many plain passes, net of its costs, while so many tokens were written."""
        balance = self._balance + max(saved, -_MAX_LOSS) + _ALLOWANCE * tokens
        self._trial -= 1
        self._set(balance)

    def rest(self, tokens: int) -> None:
        self._balance += _ALLOWANCE * tokens
        if self._balance >= 0:
            self._set(self._balance)

    def time_round(self, seconds: float, tokens: int, plain: float) -> None:
        """`plain` is what the cost curve says of a pass without a draft."""
        self._seconds += min(seconds, (tokens + _MAX_LOSS) * plain)
        self._tokens += tokens
        self._trial -= 1
        if self._tokens >= _SPELL_TOKENS + _SPELL_GROWTH * max(self._balance, 0.0):
            self.probing = True
            if self._seconds < self._tokens * (plain - min(_DOUBT_SECONDS, _DOUBT_SHARE * plain)):
                self._settle(plain)

    def time_plain(self, seconds: float) -> None:
        self._plain_seconds.append(seconds)
        if len(self._plain_seconds) == _PROBE_PASSES:
            # A coarse clock may see no time pass.
            self._settle(median_low(self._plain_seconds) or self._seconds / self._tokens or 1.0)

    def _settle(self, plain: float) -> None:
        saved = self._tokens * (1 + _ALLOWANCE) - self._seconds / plain
        self.probing, self._seconds, self._tokens, self._plain_seconds = False, 0.0, 0, []
        self._set(self._balance + saved)

    def _set(self, balance: float) -> None:
        self._balance = min(max(balance, -_MAX_DEBT), _MAX_BALANCE)
        if self.resting and balance >= 0:
            self._trial = _TRIAL_ROUNDS
        self.resting = balance < 0 and self._trial <= 0
