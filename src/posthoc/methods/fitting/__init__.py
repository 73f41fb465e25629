"""A sampler whose coefficients are fitted to one model by least squares. docs/fitting.md has the method."""
