"""The forests for which ONNX Runtime's answer is not the one that `reading` defines."""

import numpy as np
import onnx

from shoal.model.trees import splits
from shoal.model.trees.reading import Attributes


def quirk_of(node: onnx.NodeProto) -> str | None:
    """What ONNX Runtime does wrong with this node, if anything."""
    a = Attributes(node)
    is_new = node.op_type == "TreeEnsemble"
    transform = a["post_transform"].i if is_new else a["post_transform"].s
    modes = set(a.numbers("nodes_modes").tolist()) if is_new else set(a["nodes_modes"].strings)
    if modes & {splits.NEQ, b"BRANCH_NEQ"}:
        return "sends NaN down the true side of every test for inequality"
    if splits.MEMBER in modes:
        return "finds fractions in a set of whole numbers"
    if transform in (4, b"PROBIT"):
        return "computes PROBIT to only three digits, and for two classes only one score"
    if node.op_type == "TreeEnsembleClassifier":
        return _of_classifier(a)
    if a.numbers("base_values", "float64").any() and not _always_votes(
        a, "target", a["n_targets"].i
    ):
        return "drops the base value of a target that has no vote"
    if a["n_targets"].i == 1:
        if transform not in (0, b"", b"NONE"):
            return "ignores the transform of a single target"
        voters = a.numbers("target_treeids") << 32 | a.numbers("target_nodeids")
        if len(splits.distinct(voters)) < len(voters):
            return "counts only a leaf's first vote for a single target"
    return None


def _of_classifier(a: Attributes) -> str | None:
    classes = len(a["classlabels_strings"].strings) or len(a["classlabels_int64s"].ints)
    voted, bases = a.numbers("class_ids"), len(a.numbers("base_values", "float64"))
    weights = a.numbers("class_weights", "float64")
    if classes == 1:
        return "labels a single class 0 or 1"
    if classes == 2:
        if voted.any() or bases > 1:
            return "misreads two classes unless all votes are for the first"
        if a["post_transform"].s == b"LOGISTIC" and (weights >= 0).all():
            return "compares a margin with 0.5 when no weight is negative"
    elif (weights <= 0).any() and not bases and not _always_votes(a, "class", classes):
        return "never chooses a class that got no vote"
    return None


def _always_votes(a: Attributes, prefix: str, targets: int) -> bool:
    """Whether, for each target, every leaf of some tree has a vote."""
    is_leaf = np.array([mode == b"LEAF" for mode in a["nodes_modes"].strings], bool)
    trees, leaves = np.unique(a.numbers("nodes_treeids")[is_leaf], return_counts=True)
    pair = a.numbers(f"{prefix}_treeids") * targets + a.numbers(f"{prefix}_ids")
    pairs, voters = np.unique(
        splits.distinct(pair << 32 | a.numbers(f"{prefix}_nodeids")) >> 32, return_counts=True
    )
    needed = leaves[np.searchsorted(trees, pairs // targets).clip(max=len(trees) - 1)]
    return len(np.unique(pairs[voters >= needed] % targets)) == targets
