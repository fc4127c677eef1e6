"""Annotates a video's frames with the regime, the reward, the belief and alarms."""

from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from nsbench.experiments.reports.plot_style import use_plot_style
from nsbench.experiments.videos.rollout import Rollout

_STRIP_HEIGHT = 0.085  # As a fraction of the frame's width.
_LEFT, _RIGHT = 0.11, 0.99  # The horizontal extent of the plots, as fractions of the width.
_MAX_CURVES, _MAX_FACTORS = 8, 4
_ALARM_COLOR, _ALARM_STEPS = "#d55e00", 8


class Overlay:
    """Adds text to each image, and strip charts of the rollout up to the image's step."""

    def __init__(self, rollout: Rollout, title: str, width: int) -> None:
        self._title, self._width = title, width
        self._context, self._rewards = rollout.context, rollout.reward
        self._alarms = np.flatnonzero(rollout.alarm)
        self._strips = self._draw_strips(rollout)
        self._font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), max(width // 42, 9))

    def draw_frame(self, image: np.ndarray, step: int) -> np.ndarray:
        """Returns the video frame for `step`, given its [height, width, 3] uint8 `image`."""
        strips, width, margin = self._strips.copy(), self._width, self._width // 80
        visible_fraction = _LEFT + (_RIGHT - _LEFT) * (step + 1) / len(self._rewards)
        strips[:, round(visible_fraction * width) :] = 255
        frame = Image.fromarray(np.vstack([image, strips]))
        draw = ImageDraw.Draw(frame)
        stroke_width = max(width // 400, 1)
        style: Any = {"font": self._font, "stroke_width": stroke_width, "stroke_fill": "#222"}
        factors = [
            f"{name} = {', '.join(f'{value:.3g}' for value in values[step].ravel())}"
            for name, values in self._context.items()
        ]
        lines = [self._title, *factors[:_MAX_FACTORS], f"reward {self._rewards[step]:.2f}"]
        draw.multiline_text((margin, margin), "\n".join(lines), "white", **style)
        if ((self._alarms <= step) & (step < self._alarms + _ALARM_STEPS)).any():
            draw.rectangle((0, 0, width - 1, len(image) - 1), None, _ALARM_COLOR, margin // 2 + 1)
            draw.text((width - margin, len(image) - margin), "alarm", "white", anchor="rd", **style)
        return np.asarray(frame)

    def _draw_strips(self, rollout: Rollout) -> np.ndarray:
        """Returns an RGB image with the charts of the whole rollout."""
        series = {
            "observed": [] if rollout.obs is None else [rollout.obs],
            "regime": list(rollout.context.values()),
            "belief": rollout.beliefs,
            "reward": [rollout.reward],
        }
        strips = {
            name: np.hstack([x.reshape(len(x), -1) for x in arrays], dtype=float)
            for name, arrays in series.items()
            if any(x.size for x in arrays)
        }
        height = 2 * round(
            _STRIP_HEIGHT * self._width * len(strips) / 2
        )  # MP4 requires it to be even.
        dpi = self._width / 6.4
        with use_plot_style():
            figure = Figure((6.4, (height + 0.01) / dpi), dpi)
            figure.set_layout_engine("none")
            layout = {"left": _LEFT, "right": _RIGHT, "bottom": 0.03, "top": 0.97, "hspace": 0.15}
            rows = figure.subplots(len(strips), squeeze=False, gridspec_kw=layout)[:, 0]
            for axes, (name, values) in zip(rows, strips.items(), strict=True):
                axes.plot(values[:, :_MAX_CURVES], linewidth=1.1, drawstyle="steps-post")
                axes.set(xlim=(0, len(values)))
                axes.text(-0.01, 0.5, name, ha="right", va="center", transform=axes.transAxes)
                axes.set_axis_off()
                style = {"transform": axes.get_xaxis_transform(), "linewidth": 0.7, "zorder": 0}
                axes.vlines(self._alarms, 0, 1, color=_ALARM_COLOR, linestyle=":", **style)
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        return np.asarray(image.resize((self._width, height)))
