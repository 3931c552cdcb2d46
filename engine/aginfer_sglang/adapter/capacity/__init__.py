"""The seams that make the host tier hold more: one copy a host, and the codecs.

They touch only the host pools, and so attach at every level, and to any SGLang that has their names.
"""
