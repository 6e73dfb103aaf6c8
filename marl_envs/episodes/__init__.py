"""How episodes end and restart: pure functions on flags and masks.

Flags are small, so they live on the host as NumPy arrays, where an operation costs a fraction of torch's.
"""
