"""A model made ready to run: what sessions, jobs and commands share."""

from shoal.engine.engine import Engine, Feed

__all__ = ["Engine", "Feed"]
