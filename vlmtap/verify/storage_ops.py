"""The reference for `+mergeK`, `+half`, `+int8` and `+bits`."""

import torch

from vlmtap.taps.parser import Tap


def apply_storage_ops(tap: Tap, values: torch.Tensor, kept: list[int]) -> tuple[torch.Tensor, list[int]]:
    """Merge and round a tap's values, whose positions are `kept`. Return the new values and positions."""
    values = values.float()
    if tap.merge_factor and len(values):
        clusters = sorted(_clusters(values.double(), tap.merge_factor).items())
        # In float32, the order of a sum would move a value across the border of two int8 codes.
        means = torch.stack([values[members].double().mean(0) for _, members in clusters])
        values = torch.nn.functional.normalize(means, dim=-1).float()
        kept = [kept[row] for row, _ in clusters]
    if tap.compact == "half":
        values = values.half()
    elif tap.compact == "bits":
        values = torch.where(values > 0, 1.0, -1.0)
    elif tap.compact == "int8":
        mantissa, exponent = torch.frexp(values.abs().amax(-1, keepdim=True) / 127)
        scale = torch.ldexp((mantissa * 2**17).floor() / 2**17, exponent)
        values = (values / scale).nan_to_num(0).round().clamp(-127, 127) * scale
    return values, kept


def _clusters(rows: torch.Tensor, factor: int) -> dict[int, list[int]]:
    """Return each cluster's members, by the first of those that are nearest to its mean."""
    from scipy.cluster.hierarchy import fcluster, linkage

    if len(rows) == 1:
        return {0: [0]}
    tree = linkage(torch.pdist(1 - rows @ rows.T).numpy(), "ward")
    labels = torch.from_numpy(fcluster(tree, max(len(rows) // factor, 1), "maxclust"))
    clusters = {}
    for label in labels.unique():
        members = (labels == label).nonzero().flatten()
        distances = (rows[members] - rows[members].mean(0)).norm(dim=1)
        nearest = members[distances <= distances.min() * (1 + 1e-6) + 1e-12]
        clusters[int(nearest[0])] = members.tolist()
    return clusters
