"""Features of images, and scores of one set of them against another."""
