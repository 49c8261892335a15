"""Decisions about a group in a cluster: who leads it, who holds its copy, where its ranks are."""
