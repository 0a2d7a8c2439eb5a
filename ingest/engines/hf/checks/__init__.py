"""Holding the fast paths to the model's own code: the self-check before a job, and the audit during it.

Takes a loaded model, and gives the fast paths that can be trusted, or stops a job whose values are wrong.
Within hf/, it may import forward/, outputs/ and `window`.
"""
