"""What the shipped learners share. It uses only what any program may, and is not public itself.

`weights` and `optimisers` keep their state in the view, `network` and `operators` give gradients,
and `shards` adds them up in an order that no group size changes.
"""
