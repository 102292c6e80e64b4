"""A model made ready to run: what sessions, jobs and commands share."""

from shoal.engine.engine import Engine
from shoal.engine.feeds import Feed

__all__ = ["Engine", "Feed"]
