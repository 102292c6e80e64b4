"""Where a caller's values enter and leave: checks of feeds, and maps and strings as tensors."""
