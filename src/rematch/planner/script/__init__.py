"""Planning for an unmodified script, and training one under a plan. All of it runs in the script's process."""
