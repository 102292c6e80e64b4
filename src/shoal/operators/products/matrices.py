"""Determinants, and distances between the rows of two matrices."""

from shoal.model.rows.rules import spelled
from shoal.operators.registry import MICROSOFT, Trait, define

define("Det", rows=spelled("*..", "*"), traits=Trait.UNCOUNTED)
define("CDist", domain=MICROSOFT, rows=spelled("m. n.", "mn"))
