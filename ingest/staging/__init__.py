"""Checking and planning a job before anything is computed or stored.

Takes a call's options or a job file. Gives, for each run, its planned prompts, its variants, its recipe and the size
of its parts. It may import all of ingest but `job` and external/.
"""
