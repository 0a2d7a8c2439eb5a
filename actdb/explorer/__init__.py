"""`actdb explore`: a store in the browser. It takes a store, and only ever reads it.

`server.py` turns an address into one of the `screens/`, which is a form and some panels. `jobs.py` makes each panel on
a thread of its own, from a `Reader`. It may import `database` and all below.
"""
