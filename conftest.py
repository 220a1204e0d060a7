pytest_plugins = ["tests.support.internal_errors"]
