"""Waits with a deadline."""

import threading

import pytest

from ntp.waiting import call_within, poll_until


def test_a_condition_is_tried_once_even_with_no_time():
    assert poll_until(lambda: 1, 0) is True and poll_until(lambda: 0, 0) is False
    assert poll_until(iter([0, 0, 1]).__next__, 600, 0)


def test_a_call_leaves_its_result_or_error_and_no_thread():
    assert call_within(600, lambda: 7, "bounded").result(0) == 7
    with pytest.raises(ZeroDivisionError):
        call_within(600, lambda: 1 / 0, "bounded").result(0)
    assert "bounded" not in [thread.name for thread in threading.enumerate()]


def test_a_blocked_call_is_left_behind():
    release = threading.Event()
    future = call_within(0.01, release.wait, "blocked")
    assert not future.done()
    release.set()
    assert future.result(600)
