"""What the planner is asked: the options, the job and the model."""
