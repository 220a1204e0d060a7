pytest_plugins = ["tests.support.internal_errors", "tests.support.user_defaults"]
