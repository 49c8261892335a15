"""The worker process, and what its owner needs to start it and talk to it."""
