"""Protobuf schemas, length-delimited streams and the text format."""
