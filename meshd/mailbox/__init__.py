"""A member's shared memory: the control block (ring and gauges) and the view."""
