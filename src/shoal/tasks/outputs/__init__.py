"""How a model's outputs become columns and labels, whatever the task."""
