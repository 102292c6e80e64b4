"""A model made ready to run. Code above this package sees it as a `Model`.

model, info, batching   The protocol, and what it tells of a model.
boundary/               Checking feeds, and converting maps and strings at a model's edges.
engine, gpu/, devices   The implementations for one device, and the choice between them.
loading/                File to plan, through the cache.
execution/              Running a plan.
tolerance/, tuning/     Choosing its arithmetic, and its kernels.
pickling, placement     For pickled sessions, and for `shoal inspect`.
"""
