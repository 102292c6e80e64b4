"""One job over several processes, which `cluster` starts here or on Ray.

The driver cuts the rows into parts, and each worker runs its parts through the same `Stream` that a
single process uses. Only the driver writes the output and its checkpoint, in order, so no worker's
death can harm them.

    schedule, liveness, shared_tuning  Who gets which rows, who is alive, who has which tuning.
    driver, worker                     The two ends, which do the I/O for those decisions.
    pool, launchers                    How many workers there are, and how each starts.
    messages, dispatch                 What the two ends say to each other.
    transfer/                          How the model, the rows and the results travel.
"""
