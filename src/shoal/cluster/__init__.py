"""Starts processes here or on Ray, talks to them, and delivers a model to them.

The process that starts others is their parent. Each child runs one service, such as a job's worker
or a shard, of which this package knows nothing.

    messages                     What a parent and its children say to each other.
    pool, links                  The parent's end: its children, and a link to each.
    process, actor               The two kinds of link: on this machine, and on Ray.
    endpoint                     The child's end, which runs the service.
    files                        Gets a model to each machine once.
    ray_connection, private_ray  Finds the user's Ray cluster, or starts one.

A child imports `endpoint`, `actor` and `messages` before it makes the settings that NumPy and Arrow
read. So those import nothing that is large.
"""
