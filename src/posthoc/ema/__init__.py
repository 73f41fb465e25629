"""Post-hoc EMA: profiles, tracking, snapshots and reconstruction."""
