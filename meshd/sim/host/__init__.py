"""A simulated machine: its disk, its worker processes, and their rings and links."""
