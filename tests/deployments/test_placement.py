import pytest

from tests.deployments.fakes import fake_plan
from vlmtap.deployments.placement import Node, place
from vlmtap.errors import UsageError


def nodes(*gpus):
    return [Node(f"node{index}", 4, count) for index, count in enumerate(gpus)]


@pytest.mark.parametrize(
    ("gpus", "ranks", "replicas", "spans"),
    [
        ((2,), 2, 1, False),
        ((0, 4), 2, 2, False),
        ((1, 1), 2, 1, True),
        ((3, 3), 2, 2, False),
        ((3, 3), 2, 3, True),
    ],
)
def test_gpus_go_to_the_replica_or_to_bundles_but_never_both(gpus, ranks, replicas, spans):
    placement = place(fake_plan(gpu=True, ranks=ranks, replicas=replicas), nodes(*gpus))
    held = placement.options["ray_actor_options"].get("num_gpus", 0)
    bundles = placement.options.get("placement_group_bundles", [])
    assert placement.spans_nodes == spans
    assert (held, bundles) == ((0, [{"GPU": 1}] * ranks) if spans else (ranks, []))


def test_a_cluster_that_is_too_small_is_an_error():
    with pytest.raises(UsageError, match=r"2 x 2 GPUs are needed .* has 3"):
        place(fake_plan(gpu=True, ranks=2, replicas=2), nodes(2, 1))
    with pytest.raises(UsageError, match="no node"):
        place(fake_plan(), [Node("head", 0, 0)])


def test_cpu_replicas_have_room_to_scale():
    assert place(fake_plan(max_replicas=5), nodes(0, 0)).options["max_replicas_per_node"] == 3
