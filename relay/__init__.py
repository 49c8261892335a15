"""Rounds between the members of a group, and the links that carry them."""
