"""`actdb doctor`: takes a device and perhaps a model, and gives lines of checks and speeds for a bug report.

It may import `Database` and all below it.
"""
