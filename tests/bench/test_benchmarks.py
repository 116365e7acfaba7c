"""The benchmarks are too slow for CI, but must keep up with the registry."""

import pytest

from benchmarks.methods import contender, entries


@pytest.mark.parametrize("entry", entries(), ids=lambda entry: f"{entry.draft}-{entry.verifier}")
def test_every_row_of_the_table_of_methods_runs(entry, llama, weaker):
    draft = entry.draft.format(same=weaker, other=weaker)
    (output,) = contender(llama, draft, entry)(["the cat"], 4)
    assert 0 < output.passes <= len(output.token_ids) <= 4
