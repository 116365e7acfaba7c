"""Drafters for targets whose layers a drafter's file can, or cannot, hold."""

import drafters
import pytest

import headlong


@pytest.mark.parametrize(
    ("family", "kind"), [("granite", "small"), ("qwen3.5-moe", "heads"), ("gemma4", "mlp")]
)
def test_a_trained_drafter_drafts(checkpoint, drafter_for, family, kind):
    model, options = headlong.load(checkpoint(family)), {"max_new_tokens": 20, "min_new_tokens": 20}
    draft = {
        "name": "trained",
        "model": str(drafter_for(checkpoint(family), kind)),
        "shape": "chain",
    }
    drafted = model.generate("one two", draft=draft, **options)
    assert drafted.token_ids == model.generate("one two", draft="none", **options).token_ids
    assert drafted.stats.drafted > 0


@pytest.mark.parametrize("family", ["granitemoe", "lfm2", "gemma4", "phi3"])
def test_layers_that_a_drafter_cannot_hold_are_refused_at_once(checkpoint, tmp_path, family):
    with pytest.raises(headlong.HeadlongError, match="Train the kind eagle3, dflash, mlp or heads"):
        drafters.train(checkpoint(family), tmp_path / "drafter")
    assert not (tmp_path / "drafter").exists()
