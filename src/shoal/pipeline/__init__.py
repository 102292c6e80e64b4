"""A task that stays loaded, and answers calls from any number of threads."""
