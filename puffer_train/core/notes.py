"""Notes: what a user should know about a choice that was made for them.

They go through the `puffer_train` logger, so Python prints them on standard error until a
dashboard or the user's program takes them over.
"""

import logging

logger = logging.getLogger("puffer_train")


def note(message: str) -> None:
    logger.warning("%s", message)
