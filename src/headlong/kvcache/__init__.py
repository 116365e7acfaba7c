"""The KV cache's bookkeeping: slots, sequences, the prefix cache and the token tree."""
