"""Collectives over NumPy arrays that survive the death of any member.

g = group.create(secret=key)            # elsewhere: g = group.join(address, secret=key)
g.update(min_size=3)
try:
    total = g.all_reduce(x)
except group.MembershipChanged:         # on every survivor, or on none
    total = g.all_reduce(x)
"""

from shoal.group.api import Group, create, join
from shoal.group.errors import Evicted, MembershipChanged

__all__ = ["Evicted", "Group", "MembershipChanged", "create", "join"]
