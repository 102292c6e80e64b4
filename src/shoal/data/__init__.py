"""Files to Arrow arrays to model inputs, and outputs back to files."""
