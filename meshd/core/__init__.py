"""Every decision about a group, free of I/O and clocks: events in, actions out.

`group.Group` is the entry point. It owns the processes' lifecycle, and leaves what to publish to
`lockstep.Lockstep` for a step program or `pool.Pool` for any other.
"""
