"""What a user sees of a result: report objects, text tables, figures and the token page.

Takes Arrow tables, or a selection's rows. It may import `analyses`, `probes`, `query`, `store` and `_util`.
`analyses.py`, `changes.py`, `page.py`, `probes.py` and `sweeps.py` hold the public classes, which `actdb` exports for
annotations, so they import torch, scikit-learn and Matplotlib only when these are needed.
"""
