"""The programs that ship with meshd. They use only what any program may use."""
