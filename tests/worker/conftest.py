from tests.worker.devices import any_device, device, pytest_runtest_setup  # noqa: F401
