"""The one view of a graph, its nodes' schemas, and the faults in their form."""
