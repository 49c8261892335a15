"""What the shipped programs share. It uses only what any program may, and is not public itself.

For learning: `weights` and `optimisers` keep their state in the view, `network`, `operators` and
`losses` give gradients, and `shards` adds them up in an order that no group size changes.

For dealing with the user: `settings` checks what was set, `extras` says what to install, `files`
reads and writes, `onnx_file` builds models, and `wording` has what messages share.
"""
