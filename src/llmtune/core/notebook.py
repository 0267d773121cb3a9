"""Shows a progress bar in a notebook. It is plain HTML, which needs no widgets and is saved with it."""

import html
import sys
import time

_SECONDS_BETWEEN_UPDATES = 0.5


def is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class Bar:
    def __init__(self, total: int) -> None:
        from IPython.display import DisplayHandle

        self._handle, self._total, self._shown_at = DisplayHandle(), total, 0.0

    def update(self, done: int, text: str) -> None:
        if (
            self._shown_at
            and done < self._total
            and time.monotonic() - self._shown_at < _SECONDS_BETWEEN_UPDATES
        ):
            return
        bar = f'<progress value="{done}" max="{self._total}"></progress> <code>{html.escape(text)}</code>'
        show = self._handle.update if self._shown_at else self._handle.display
        show({"text/html": bar, "text/plain": text}, raw=True)
        self._shown_at = time.monotonic()
