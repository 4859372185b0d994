"""The windows of `--show`. They use Tk, because the headless OpenCV wheel has no GUI."""

from time import monotonic, sleep
from typing import Any

import cv2
import numpy as np
from PIL import Image

from multibox.utils.errors import MultiboxError
from multibox.utils.terminal import escape_control_characters

_MAX_SCREEN_FRACTION = 0.8
_POLL_SECONDS = 0.01
_MAX_FRAME_SECONDS = 1.0  # a longer gap in a file's timestamps is shortened


class PreviewWindows:
    """Shows each live source in its own window, and files in a shared one."""

    def __init__(self) -> None:
        try:
            import tkinter
        except ImportError as error:
            raise MultiboxError("--show requires Python's tkinter (Debian: python3-tk).") from error
        try:
            self._root = tkinter.Tk(className="multibox")
        except tkinter.TclError as error:
            raise MultiboxError(f"--show requires a display ({error}). Use --out.") from error
        self._root.withdraw()
        self._root.bind_all("<Key>", self._handle_key)
        self._root.report_callback_exception = self._request_stop  # Ctrl-C inside a callback
        self._labels: dict[str | None, Any] = {}
        self._is_stop_requested = self._is_key_pressed = False
        self._frame_time = self._display_time = 0.0

    def show(self, name: str, pixels: np.ndarray, time: float | None, is_live: bool) -> None:
        """Display a frame. An image waits for a key, and a video file plays at its frame rate.

        Raises:
            KeyboardInterrupt: The user pressed Q or Esc, or closed a window.
        """
        from PIL.ImageTk import PhotoImage

        if time is not None and not is_live:
            self._wait_for_frame(time)
        label = self._get_label(name if is_live else None)
        title = escape_control_characters(name)
        label.master.title(f"{title} (press any key)" if time is None else title)
        photo = PhotoImage(Image.fromarray(self._fit_to_screen(pixels)), master=self._root)
        label.configure(image=photo)
        label.photo = photo  # Tk does not keep a reference
        self._is_key_pressed = False
        self._process_input()
        while time is None and not self._is_key_pressed:
            sleep(_POLL_SECONDS)
            self._process_input()

    def close(self) -> None:
        self._root.destroy()

    def _get_label(self, key: str | None) -> Any:
        import tkinter

        if key not in self._labels:
            window = tkinter.Toplevel(self._root)
            window.protocol("WM_DELETE_WINDOW", self._request_stop)
            self._labels[key] = tkinter.Label(window, borderwidth=0)
            self._labels[key].pack(expand=True)
        return self._labels[key]

    def _fit_to_screen(self, pixels: np.ndarray) -> np.ndarray:
        size = np.array(pixels.shape[1::-1])
        screen_size = self._root.winfo_screenwidth(), self._root.winfo_screenheight()
        scale = _MAX_SCREEN_FRACTION * (screen_size / size).min()
        if scale >= 1:
            return pixels
        target_size = np.ceil(size * scale).astype(int).tolist()
        return cv2.resize(pixels, target_size, interpolation=cv2.INTER_AREA)

    def _wait_for_frame(self, time: float) -> None:
        interval = min(time - self._frame_time, _MAX_FRAME_SECONDS)
        now = monotonic()
        self._frame_time, self._display_time = time, max(self._display_time + interval, now)
        sleep(self._display_time - now)

    def _process_input(self) -> None:
        self._root.update()
        if self._is_stop_requested:
            raise KeyboardInterrupt

    def _handle_key(self, event: Any) -> None:
        self._is_key_pressed = True
        self._is_stop_requested |= event.keysym in ("q", "Q", "Escape")

    def _request_stop(self, *_: object) -> None:
        self._is_stop_requested = True
