"""Objects in S3 or GCS, with no knowledge of runs: requests, a lock, and reads of byte ranges through a local cache.

It takes a URL and keys, and gives bytes. Of `actdb.store` it may import only `local`.
"""
