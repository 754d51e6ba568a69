"""Frames in a window, through pygame-ce."""

import os
import time

import numpy as np

from puffer_train.core.errors import UsageError
from puffer_train.core.extras import require
from puffer_train.core.notes import note
from puffer_train.render import Screen

_UNSEEN_DRIVERS = ("offscreen", "dummy")
_TAP_SECONDS = 0.12  # a key that is down for less counts once


class Window(Screen):
    """Its close button, Escape and Q close it."""

    def __init__(self, fps: float, title: str) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        self._pygame = pygame = require("pygame", extra="window", purpose="A window")
        advice = "Use --render terminal or --video FILE.mp4 instead."
        try:
            pygame.display.init()
        except pygame.error as error:
            raise UsageError(f"no window can be opened ({error}). {advice}") from error
        # With no display, SDL would draw where nobody can see.
        if pygame.display.get_driver() in _UNSEEN_DRIVERS and "SDL_VIDEODRIVER" not in os.environ:
            pygame.display.quit()
            raise UsageError(f"no window can be opened, as there is no display. {advice}")
        if (driver := pygame.display.get_driver()) in _UNSEEN_DRIVERS:
            note(f"SDL_VIDEODRIVER is '{driver}', so the window cannot be seen. {advice}")
        pygame.display.set_caption(title)
        super().__init__(fps)
        self._title, self._down_since = title, dict[str, float]()

    def held(self) -> list[str]:
        latest = time.monotonic() - _TAP_SECONDS
        return [key for key, since in self._down_since.items() if since <= latest]

    def _show(self, frame: np.ndarray) -> None:
        pygame = self._pygame
        size = frame.shape[1::-1]
        if pygame.display.get_surface() is None:
            zoom = max(1, 640 // max(size))
            pygame.display.set_mode((size[0] * zoom, size[1] * zoom), pygame.RESIZABLE)
        for event in pygame.event.get():
            key = event.key if event.type == pygame.KEYDOWN else None
            if event.type == pygame.QUIT or key in (pygame.K_ESCAPE, pygame.K_q):
                self.close()
                return
            if event.type in (pygame.KEYDOWN, pygame.KEYUP):
                name = pygame.key.name(event.key).strip("[]").replace("return", "enter")
                self._down_since.pop(name, None)
                if event.type == pygame.KEYDOWN:
                    self._down_since[name] = time.monotonic()
                    self.presses.append(name)
        if self.caption:
            pygame.display.set_caption(f"{self._title}: {self.caption.strip()}")
        screen = pygame.display.get_surface()
        image = pygame.image.frombuffer(frame.tobytes(), size, "RGB")
        place = image.get_rect().fit(screen.get_rect())
        screen.fill((0, 0, 0))
        screen.blit(pygame.transform.smoothscale(image, place.size), place)
        self._pace.wait()
        pygame.display.flip()

    def _finish(self) -> None:
        self._pygame.display.quit()
