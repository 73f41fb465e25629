"""The sweep of a finished pipeline: the same pictures in fewer calls."""
