"""`jax.monitoring`: libraries record events, and listeners receive them. pullback records none."""

from collections.abc import Callable
from typing import Any

type Listener = Callable[..., None]


class _Channel:
    """The listeners for one kind of event."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []

    def register(self, callback: Listener) -> None:
        self.listeners.append(callback)

    def unregister(self, callback: Listener) -> None:
        self.listeners.remove(callback)

    def notify(self, *args: Any, **kwargs: Any) -> None:
        for listener in tuple(self.listeners):
            listener(*args, **kwargs)


_events, _durations, _time_spans, _scalars = _channels = [_Channel() for _ in range(4)]

register_event_listener = _events.register
register_event_duration_secs_listener = _durations.register
register_event_time_span_listener = _time_spans.register
register_scalar_listener = _scalars.register
unregister_event_listener = _events.unregister
unregister_event_duration_listener = _durations.unregister
unregister_event_time_span_listener = _time_spans.unregister
unregister_scalar_listener = _scalars.unregister


def record_event(event: str, **kwargs: str | int) -> None:
    _events.notify(event, **kwargs)


def record_event_duration_secs(event: str, duration: float, **kwargs: str | int) -> None:
    _durations.notify(event, duration, **kwargs)


def record_event_time_span(
    event: str, start_time: float, end_time: float, **kwargs: str | int
) -> None:
    _time_spans.notify(event, start_time, end_time, **kwargs)


def record_scalar(event: str, value: float, **kwargs: str | int) -> None:
    _scalars.notify(event, value, **kwargs)


def clear_event_listeners() -> None:
    for channel in _channels:
        channel.listeners.clear()
