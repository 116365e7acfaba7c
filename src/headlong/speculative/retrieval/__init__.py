"""Drafts without a model: from the input, the prediction, earlier answers and a corpus."""
