"""`meshd sweep`: one run of a step program for each combination of some settings.

command.py  runs them, and skips those that are done. Start here
grid.py     the combinations, and their folders
summary.py  the table, summary.csv and the plot
"""
