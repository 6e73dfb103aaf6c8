collect_ignore = ["smax_oracle.py"]  # It imports JAX, which is in an environment of its own.
