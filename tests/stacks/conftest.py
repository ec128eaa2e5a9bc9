import pytest


@pytest.fixture
def calls(monkeypatch):
    from serving import Calls

    return Calls().watch(monkeypatch)


@pytest.fixture
def said(plugin, caplog, monkeypatch):
    """Returns the warnings of the module's `plugin`, as if it had given none before."""
    monkeypatch.setattr(plugin, "_left", set())
    monkeypatch.setattr(plugin, "_unserved", set())
    monkeypatch.setattr(plugin._log, "handlers", [caplog.handler])
    monkeypatch.setattr(plugin._log, "propagate", False)
    return lambda: [each.getMessage() for each in caplog.records if each.name == plugin._log.name and each.levelno > 20]


@pytest.fixture
def unprepared(plugin, monkeypatch):
    """Takes the module's `plugin` back to before its first model."""
    monkeypatch.setattr(plugin, "_prepared", set())
    monkeypatch.setattr(plugin, "is_on", True)


@pytest.fixture
def untested(plugin, unprepared, monkeypatch):
    monkeypatch.setattr(plugin, "tested_version", "0.0.1")


@pytest.fixture
def loaded(unprepared, monkeypatch):
    """The configs that the plugin loads, which a test can have chosen for any arch with `pretend_arch`."""
    from dsa_indexer.integrations.servers import startup

    configs = set()
    monkeypatch.setattr(startup, "load_configs", configs.update)
    return configs
