"""`Averager`, and the snapshots that it writes."""
