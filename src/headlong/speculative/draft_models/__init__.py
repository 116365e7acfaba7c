"""Models that are cheaper than the target, behind one interface."""
