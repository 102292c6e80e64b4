"""The planner's graph of primitives, and the steps and tables that a plan is made of."""
