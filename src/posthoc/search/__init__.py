"""The sweep and its report."""
