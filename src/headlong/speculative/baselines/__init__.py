"""Published drafters that lose to `auto`, kept for comparison.

A new back end need not support them.
"""
