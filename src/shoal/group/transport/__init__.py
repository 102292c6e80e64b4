"""How bytes get from one member to another: sockets, frames, links and heartbeats."""
