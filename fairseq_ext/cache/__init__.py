"""The folder of derived files: its keys, its entries and their locks.

``entries.py`` is the way in. ``fingerprint.py`` and ``file_digests.py`` make keys.
"""
