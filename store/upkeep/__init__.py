"""Work on whole stores: verify, repair, copy and remove.

It takes a `Store` and the names of runs, and gives the faults that it found or the runs that it copied.
It may import everything else in `actdb.store`.
"""
