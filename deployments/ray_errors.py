"""The errors that Ray raises when a replica is gone, and their causes in plain words."""

from ray import exceptions

REPLICA_LOST = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,  # its answer was on a node that died
)


def replica_loss_cause(error: Exception) -> str:
    if isinstance(error, exceptions.OutOfMemoryError):
        return "Ray killed its replica because the node ran out of memory"
    return "its replica was lost"
