"""The mock's own tests run only under its plugin, so that a run on a real GPU never loads it."""


def pytest_ignore_collect(config):
    return None if config.pluginmanager.has_plugin("cuda.mock.plugin") else True
