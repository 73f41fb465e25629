"""A folder for each family of models, with its tasks, networks, losses and importers."""
