"""The search over EMA length, stopping point and guidance, and its report."""
