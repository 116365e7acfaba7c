"""Recurrent layers under draft trees, rollback and prefix reuse, on any executor."""
