"""Reading stored vectors quickly. Nothing here knows SQL.

It takes handles, each of which names an array and a row, and gives those rows, their dot products or their sums.
It may import `store` and `_util`.
"""
