"""One module for each trainer's conventions. `checkpoints.table` lists them."""
