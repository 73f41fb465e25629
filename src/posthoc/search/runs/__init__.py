"""The sweep of one of posthoc's own runs."""
