"""Silences the warnings that libraries print at every start, and that say nothing about a user's run."""

import logging
import warnings

_HARMLESS = {
    # It is said of the default config that transformers builds before it reads a checkpoint's own.
    "transformers.configuration_utils": "pad_token_id must be",
    "torch.utils.cpp_extension": "No CUDA runtime is found",
}


def silence_harmless_warnings() -> None:
    for logger in _HARMLESS:
        logging.getLogger(logger).addFilter(_matters)
    warnings.filterwarnings("ignore", "`torch.distributed.reduce_op` is deprecated", module="vllm")
    warnings.filterwarnings("ignore", "`torch.distributed.all_gather_into_tensor` is", module="torch")
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module="vlmtap")


def _matters(record: logging.LogRecord) -> bool:
    return _HARMLESS[record.name] not in str(record.msg)
