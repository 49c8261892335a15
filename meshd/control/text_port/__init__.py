"""The text port, for the clients of the original meshd."""
