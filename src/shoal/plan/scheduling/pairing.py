"""What Winograd's inner product needs to know of a layer's weights, and whether they suit it.

    a₁b₁ + a₂b₂ = ±(a₁ ± b₂)(a₂ ± b₁) ∓ a₁a₂ ∓ b₁b₂

The depth is cut into pairs. A column takes the identity for every other pair, starting with the
first or the second by its *phase*, and with alternate signs, so that the terms to be taken off do
not pile up. The error follows the sizes of a whole row and column, not of each product, so only
dense columns of like size will do. The table holds:

    depth          each channel's mean square, relative to that of all
    2 × columns    by phase, each column's sum of ±b₁b₂
    1              the root mean square of the weights, which rows are scaled to
    1              the power of two that turns them from bfloat16 into float16

Widening bfloat16 would keep the adders busy, whereas float16 is widened by other units.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.ir.attributes import PERIOD, SIGNS
from shoal.ir.graph import Graph, Node
from shoal.ir.storage import float16_scale, narrowest
from shoal.plan.rounding import is_made_by_hand

# In a smaller product, scaling the rows and correcting the sums cost what is saved.
_LEAST_DEPTH, _LEAST_COLUMNS = 256, 192
# How many times larger or smaller than their root mean square the columns may be.
_MOST_SPREAD = 12
_SAMPLED_CHANNELS = 64


def pairing_table(product: Node) -> Node | None:
    """None unless the product's weights suit the identity."""
    weights = np.asarray(product.inputs[1].array)
    depth, columns = weights.shape
    if depth < _LEAST_DEPTH or columns < _LEAST_COLUMNS or depth % PERIOD:
        return None
    if "rounding_shows" in product.attributes:
        return None
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.einsum("ij,ij->j", weights, weights) / depth)
        size = np.sqrt(np.mean(sizes**2))
    # Within this range no square or product of scaled values overflows, or loses digits.
    if not (1e-10 < size < 1e10 and _are_alike(weights, sizes, size)) or is_made_by_hand(weights):
        return None
    scale = float16_scale(weights) if narrowest(weights[:128])[0] == "bfloat16" else 1
    if scale is None:
        return None
    channels = np.einsum("ij,ij->i", weights, weights) / (columns * size**2)

    def products(pair: int) -> Any:
        return weights[2 * pair :: PERIOD] * weights[2 * pair + 1 :: PERIOD]

    corrections = [(products(x.index(1)) - products(x.index(-1))).sum(0) for x in SIGNS]
    return Graph().const(np.concatenate([channels, *corrections, [size, scale]]), "float32")


def _are_alike(weights: NDArray[np.float32], sizes: NDArray[np.float32], size: float) -> bool:
    """Whether the columns are dense, of like size, and distinct, as equal ones must stay so."""
    if sizes.min() * _MOST_SPREAD < size or sizes.max() > size * _MOST_SPREAD:
        return False
    # An odd step does not fall in with a pattern of zeros.
    sample = abs(weights[:: len(weights) // _SAMPLED_CHANNELS | 1])
    is_dense = ((sample < sizes / 64).mean(0) < 1 / 3).all()
    return bool(is_dense and len(np.unique(sizes + 1j * sample.sum(0))) == len(sizes))
