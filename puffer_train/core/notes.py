"""Notes: what a user should know about a choice that was made for them.

They go through the `puffer_train` logger, so Python prints them on standard error until a
dashboard or the user's program takes them over.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator

logger = logging.getLogger("puffer_train")


def note(message: str, topic: str = "") -> None:
    logger.warning("%s", message, extra={"topic": topic})


@contextlib.contextmanager
def only(wanted: Callable[[str, str], bool]) -> Iterator[None]:
    """Leave out the notes for which `wanted(message, topic)` is false."""

    def passes(record: logging.LogRecord) -> bool:
        return wanted(record.getMessage(), getattr(record, "topic", ""))

    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)
