"""Videos of a policy's episodes."""

import base64
import dataclasses
import functools
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import ConfigError, Environment, Policy, checked, files
from jaxrl.core.errors import no_picture
from jaxrl.core.family import family_of
from jaxrl.core.problem import Problem

MAX_SIZE, MAX_SECONDS = 2048, 600
_FRAMES_A_SECOND = 30
# The container, the codec and its pixels. Every browser plays these.
_FORMATS = {".mp4": ("mp4", "libx264", "yuv420p"), ".gif": ("gif", "gif", "rgb8")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Video:
    """A video that a notebook shows inline, with the return and the steps of what it shows."""

    path: Path | None
    total_reward: float
    steps: int
    content: bytes = dataclasses.field(repr=False)

    def _repr_html_(self) -> str:
        data = base64.b64encode(self.content).decode()
        if self.content.startswith(b"GIF"):
            return f'<img alt="An episode" src="data:image/gif;base64,{data}">'
        return f'<video controls loop muted playsinline src="data:video/mp4;base64,{data}"></video>'


def play(
    policy: Policy,
    env: Any,
    out: files.PathLike | None = "policy.mp4",
    *,
    seed: int = 0,
    deterministic: bool = True,
    size: int = 480,
    camera: str | None = None,
    max_seconds: float = 60.0,
) -> Video:
    """Renders, in real time, the first episode that `evaluate` plays with this seed.

    A notebook shows the result inline. Of a mean-field game, it shows the population on one path
    of the common noise, and its return is what an agent expects on that whole path.

    Args:
      policy: For example `result.policy(0)`.
      env: An environment that has `render`, or a mean-field game.
      out: An `.mp4` or `.gif` file, or None to write no file.
      seed: Chooses the episode.
      deterministic: Whether to act without noise. The agents of a game never do.
      size: The side of a frame, in pixels.
      camera: The name of one of a MuJoCo model's. By default its first.
      max_seconds: The video stops here if the episode has not.
    """
    path = None if out is None else Path(out).expanduser()
    if (suffix := path.suffix.lower() if path else ".mp4") not in _FORMATS:
        raise ConfigError(f"out={str(out)!r} must end in {' or '.join(_FORMATS)}.")
    size = checked("size", size, int, minimum=16, maximum=MAX_SIZE)
    max_seconds = checked("max_seconds", max_seconds, float, above=0, maximum=MAX_SECONDS)
    render, family = _renderer(env, camera), family_of(env)
    if path:
        files.check_writable(path)
    assert family.episode
    episodes = family.episode(policy, env, seed=seed, deterministic=deterministic)
    step_seconds = getattr(env, "step_seconds", None) or family.step_seconds
    stride, last = max(1, round(1 / (_FRAMES_A_SECOND * step_seconds))), dict[str, Any]()

    def frames() -> Iterator[np.ndarray]:
        for episode in itertools.islice(episodes, round(max_seconds / step_seconds) + 1):
            last.update(total_reward=float(episode.total_reward), steps=int(episode.length))
            if last["steps"] % stride == 0:
                yield _checked_frame(env, render(episode.env_state, size))

    rate = Fraction(1 / (stride * step_seconds)).limit_denominator(1000)
    content = _encode(frames(), rate, *_FORMATS[suffix])
    if path:
        files.write_atomically(path, content)
    return Video(path=path, content=content, **last)


def _has_picture(env: Any) -> bool:
    draws_itself = getattr(type(env), "render", Environment.render) is not Environment.render
    return bool((family := family_of(env)).episode and (family.render or draws_itself))


def _renderer(env: Any, camera: str | None) -> Callable[[Any, int], np.ndarray]:
    name = env.describe()["name"] if isinstance(env, Problem) else repr(env)
    if not _has_picture(env):
        raise no_picture(name)
    if not (render := family_of(env).render):
        return functools.partial(env.render, **({} if camera is None else {"camera": camera}))
    if camera is not None:
        raise ConfigError(f"{name} has one view, so leave out camera={camera!r}.")
    return functools.partial(render, env)


def _checked_frame(env: Environment, frame: Any) -> np.ndarray:
    """H.264 needs even sides, so an odd one repeats its edge."""
    frame = np.asarray(frame)
    if frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
        raise ConfigError(
            f"{env.name}.render must return uint8[height, width, 3], not "
            f"{frame.dtype}{list(frame.shape)}."
        )
    return np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")


def _encode(
    frames: Iterable[np.ndarray], rate: Fraction, container: str, codec: str, pixels: str
) -> bytes:
    import av  # Late, because it loads all of FFmpeg.

    content = io.BytesIO()
    with av.open(content, "w", format=container) as file:
        stream: Any = file.add_stream(codec, rate=rate)
        for index, frame in enumerate(frames):
            if index == 0:
                stream.height, stream.width, stream.pix_fmt = *frame.shape[:2], pixels
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())
    return content.getvalue()
