"""Trying seeds, judging what they give, and saying what went wrong."""
