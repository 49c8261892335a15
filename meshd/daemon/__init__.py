"""Processes, timers and files, on trio. It carries out what `meshd.core` decides."""
