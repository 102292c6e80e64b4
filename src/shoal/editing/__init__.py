"""Changes a model's own protobuf in place, and checks each change by running the model."""

from shoal.editing.steps import Edits, edit

__all__ = ["Edits", "edit"]
