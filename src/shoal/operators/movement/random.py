"""Operators that draw random numbers."""

from shoal.operators.registry import Trait, define

define(
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", traits=Trait.RANDOM
)
define("Bernoulli", "Multinomial", traits=Trait.RANDOM)
