"""What one run shares: time, the faults that are yet to strike, and the checks."""
