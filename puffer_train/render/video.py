"""Frames to an .mp4 or a .gif, streamed through ffmpeg so that length costs no memory."""

import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from puffer_train.core.atomic import PARTIAL_SUFFIX
from puffer_train.core.errors import RunError, UsageError
from puffer_train.core.notes import note
from puffer_train.render import Sink

_FORMATS = {
    # Players need yuv420p, which needs even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -pix_fmt yuv420p "
    "-movflags +faststart -f mp4",
    # A palette for each frame: one for all would have ffmpeg hold every frame until the last.
    ".gif": "-filter_complex split[a][b];[a]palettegen=stats_mode=single[p];"
    "[b][p]paletteuse=new=1:dither=none -f gif",
}
_FASTEST_GIF = 50  # browsers slow a faster one down to 10 frames a second


class Video(Sink):
    """The file appears on closing, whole. An older one of its name stays until then."""

    def __init__(self, path: str | os.PathLike[str], fps: float) -> None:
        self.path = Path(path).expanduser().absolute()
        self._format = self.path.suffix.lower()
        if self._format not in _FORMATS:
            raise UsageError(f"a video's name must end in .mp4 or .gif, unlike {path}.")
        if self.path.is_dir():
            raise UsageError(f"{path} is a folder. Name a file for the video.")
        self._fps = min(fps, _FASTEST_GIF) if self._format == ".gif" else fps
        self._partial = self.path.with_name(f".{self.path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.touch()
            self._partial.unlink()
        except OSError as error:
            raise UsageError(f"the video {path} cannot be written: {error.strerror}.") from error
        self._encoder: subprocess.Popen[bytes] | None = None
        self._resized = False

    def _start(self, height: int, width: int) -> "subprocess.Popen[bytes]":
        import imageio_ffmpeg

        try:
            program = imageio_ffmpeg.get_ffmpeg_exe()
        except RuntimeError as error:
            raise UsageError("a video needs the program ffmpeg. Install it.") from error
        self._size = (width, height)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by _finish)
        source = f"-v error -y -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps:g} -i -"
        command = [program, *source.split(), *_FORMATS[self._format].split()]
        # In a session of its own, so that after Ctrl-C it still finishes the file.
        return subprocess.Popen(
            [*command, f"file:{self._partial}"],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def _show(self, frame: np.ndarray) -> None:
        self._encoder = self._encoder or self._start(*frame.shape[:2])
        assert self._encoder.stdin
        if frame.shape[1::-1] != self._size and not self._resized:
            self._resized = True
            note(
                f"The frames change size, so {self.path.name} scales them all to the first one's "
                f"{self._size[0]} × {self._size[1]}. Render one size to keep them as they are."
            )
        try:
            self._encoder.stdin.write(Image.fromarray(frame).resize(self._size).tobytes())
        except BrokenPipeError:
            self.close()  # which says why

    def _finish(self) -> None:
        if not self._encoder:
            return
        assert self._encoder.stdin
        with suppress(BrokenPipeError):
            self._encoder.stdin.close()
        with self._log:
            if self._encoder.wait():
                self._partial.unlink(missing_ok=True)
                self._log.seek(0)
                cause = self._log.read().decode(errors="replace").strip()[-500:]
                raise RunError(f"ffmpeg could not write {self.path}: {cause or 'it was stopped'}")
        self._partial.replace(self.path)
