"""The `actdb` command. Start at `main.py`.

Takes the words of a command line, calls `Database` or a study, and prints the result. It is the top layer, so it may
import any other, and it alone may change the state of the process.
"""
