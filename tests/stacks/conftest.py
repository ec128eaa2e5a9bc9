import pytest


@pytest.fixture
def calls(monkeypatch):
    from serving import Calls

    return Calls().watch(monkeypatch)


@pytest.fixture
def said(plugin, caplog, monkeypatch):
    """Returns the warnings of the module's `plugin`, as if it had given none before."""
    monkeypatch.setattr(plugin, "_said", set())
    monkeypatch.setattr(plugin._log, "handlers", [caplog.handler])
    monkeypatch.setattr(plugin._log, "propagate", False)
    return lambda: [each.getMessage() for each in caplog.records if each.name == plugin._log.name and each.levelno > 20]
