"""The terms in which an operator says how its axes run from inputs to outputs."""
