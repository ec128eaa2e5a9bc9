import types

import pytest

from scripts.benchmark import clocks


@pytest.fixture
def eager_graphs(monkeypatch):
    """A graph that only repeats its launches, and always takes 32 us."""

    def capture(launches):
        return types.SimpleNamespace(replay=lambda: [each() for each in launches]), [each() for each in launches]

    monkeypatch.setattr(clocks, "capture", capture)
    monkeypatch.setattr(clocks, "time_in_turn", lambda graphs, rounds: [32.0] * len(graphs))
