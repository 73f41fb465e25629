"""From any trainer's folder to snapshots."""
