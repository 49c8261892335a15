"""A script's ranks on this host: the core's actions go in, and events come out.

ranks.py        the set of ranks, and its launches. Start here
processes.py    a rank's process, and a snapshot's frozen copy
copies.py       the frozen copies that make up the snapshots
environment.py  the variables that a rank finds
printing.py     the way from all ranks to the screens
transcript.py   what a rank prints, without what a recovery prints again
console.py      where that goes
stdin.py        rank 0's input, and feeding it again
undo.py         taking back what the ranks did to files
unseen.py       the warning about changes that cannot be taken back
"""
