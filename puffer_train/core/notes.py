"""Notes: what a user should know about a choice that was made for them.

They go through the `puffer_train` logger, so Python prints them on standard error until a
dashboard or the user's program takes them over.
"""

import contextlib
import logging
import re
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


def silenced() -> contextlib.AbstractContextManager[None]:
    return only(lambda *_: False)


def first_of_its_kind(*unwanted_topics: str) -> Callable[[str, str], bool]:
    """For `only`, among many runs. Notes that differ only in their numbers count as one."""
    seen: set[str] = set()

    def is_wanted(message: str, topic: str) -> bool:
        before = len(seen)
        seen.add(re.sub(r"\d[\d,.]*", "", message))
        return len(seen) > before and topic not in unwanted_topics

    return is_wanted
