"""What a program is: its folder, manifest and settings, and the interface it is written to."""
