"""Small tools that every layer uses: errors, options, progress, devices, threads and Ray.

They know nothing of stores or models, and import nothing else from actdb.
"""
