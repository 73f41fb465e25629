"""The networks and functions that turn samples into feature vectors."""
