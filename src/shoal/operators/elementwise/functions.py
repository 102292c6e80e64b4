"""Functions of one number."""

from shoal.operators.elementwise.broadcasting import same_name
from shoal.operators.registry import lowers

lowers("Neg", "Abs", "Floor", "Ceil", "Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh", "Erf")(same_name)
