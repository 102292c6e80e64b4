"""One model split over the members of a group.

Finding the split:

    split/, stored       What each member runs, and keeping that in the cache.

Running it, as one member:

    engine, part         The member's segments and exchanges, and surviving the loss of others.
    agreement            Whether all members make the same call, and whether it failed on any.
    resources            Whether their parts fit in memory, and their shares of the threads.

Running it for a job, whose members are shards that `cluster` starts:

    remote, coordinator  The job's end, which directs the shards.
    launchers, messages  How the shards start, and what they are told.
    shard                A shard's end.
"""
