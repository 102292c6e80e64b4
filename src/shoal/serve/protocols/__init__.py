"""One handler for each endpoint. Each reads its protocol's request, and spells its reply."""
