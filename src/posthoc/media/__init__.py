"""Image and video grids."""
