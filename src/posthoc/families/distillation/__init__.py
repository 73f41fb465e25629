"""Students that learn to draw in a few calls what a teacher draws in many."""
