def pytest_configure(config):
    config.addinivalue_line("markers", "full: of the suites whose helpers these tests import")
