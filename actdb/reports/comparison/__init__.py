"""A comparison as one self-contained page, for a reader who has not seen the store. Start at `page.py`.

Whatever is about one run only is about the last, which in a timeline is the latest.
"""
