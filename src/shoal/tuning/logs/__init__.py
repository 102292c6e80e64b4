"""Autotuning logs: writes shoal's own, and reads those of TensorFlow and XLA too."""
