"""The errors with which Ray says that a replica is gone, in a user's words."""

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
