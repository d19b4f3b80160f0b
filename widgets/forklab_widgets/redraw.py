"""Drawing off the kernel's thread, so that a slow picture never holds up a key press or Stop."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable


class Redraw:
    """Runs `draw` soon after each request, with a pause between runs. Its thread ends when it is idle."""

    def __init__(self, draw: Callable[[], None], pause: float) -> None:
        self._draw, self._pause = draw, pause
        self._changed = threading.Condition()
        self._is_wanted = self._is_running = self._is_drawing = False

    def request(self, *_change: object) -> None:
        with self._changed:
            self._is_wanted = True
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="forklab redraw", daemon=True).start()

    def wait(self) -> None:
        """Until all that was requested so far is drawn."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_wanted or self._is_drawing))

    def _run(self) -> None:
        time.sleep(self._pause / 4)  # whoever asked finishes first, and a burst of requests is one
        while self._take_request():
            try:
                self._draw()
            except Exception as error:  # reported as any thread's is, but later requests are still served
                threading.excepthook(
                    threading.ExceptHookArgs((type(error), error, error.__traceback__, None))
                )
            with self._changed:
                self._is_drawing = False
                self._changed.notify_all()
            time.sleep(self._pause)

    def _take_request(self) -> bool:
        with self._changed:
            self._is_running = self._is_drawing = self._is_wanted
            self._is_wanted = False
            return self._is_running
