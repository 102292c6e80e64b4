"""Groups rows into feeds, and isolates those that a model refuses.

windows, equal_rows     Cut a table into windows, and plan each window's feeds.
batcher                 The queue of feeds, for one caller or many.
joining, feed_timer     Make small feeds larger, and slow ones smaller.
refusals                Find the row and the cell that a model refuses.
answers, partial_results    Put what comes back in the order of the rows.
"""
