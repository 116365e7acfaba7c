"""The default drafter, which picks the fastest proposer for each pass."""
