"""What long work shows of itself."""

import io
import sys
import threading

import jax
import pytest

from jaxrl.core import activity


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self._changed = lambda: is_terminal, threading.Condition()

    def write(self, text):
        with self._changed:
            self._changed.notify_all()
            return super().write(text)

    def shows(self, text):
        with self._changed:
            return self._changed.wait_for(lambda: text in self.getvalue(), timeout=60)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_work_shows_itself_within_a_batch_and_says_when_it_compiles(is_terminal, monkeypatch):
    for name in ("_QUIET_SECONDS", "_SECONDS_BETWEEN_FRAMES", "_SECONDS_BETWEEN_LINES"):
        monkeypatch.setattr(activity, name, 0.01)
    monkeypatch.setattr(sys, "stderr", stream := Stream(is_terminal))
    with activity.shown(True), activity.working("Scoring", 2000, "replies", done=5) as advance:
        assert stream.shows("Scoring: 5 of 2,000 replies in ")
        advance(1000)
        assert stream.shows("1,005 of 2,000")
        assert "compiling" not in stream.getvalue()
        assert jax.jit(lambda: stream.shows(", compiling"))()
    assert ("\r" in stream.getvalue()) == is_terminal


def test_quiet_work_and_quick_work_show_nothing(monkeypatch, capsys):
    monkeypatch.setattr(activity, "_QUIET_SECONDS", 600)
    threads = threading.active_count()
    with activity.shown(True), activity.working("Quick"):
        assert threading.active_count() == threads + 1
        with activity.shown(False), activity.working("Quiet"):
            assert threading.active_count() == threads + 1
    assert threading.active_count() == threads
    assert not capsys.readouterr().err
