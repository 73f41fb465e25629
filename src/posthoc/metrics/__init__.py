"""Features and scores."""
