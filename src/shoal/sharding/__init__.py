"""One model split over the members of a group.

`derivation` and `annotations` choose where each node runs, by the `rules` of its operator.
`rewriting` turns that into one member's graph with exchanges in it, and `segments` cuts the graph
between the exchanges into ordinary models. A `part` runs those, and `engine` keeps the members'
parts in step. For a job, `remote` has a `crew` of members, each a `shard` that takes `orders`.
"""
