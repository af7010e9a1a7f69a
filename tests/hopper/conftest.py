from tests.devices import DEVICE


def pytest_ignore_collect(collection_path):
    """These run on CUDA and in the interpreter."""
    return DEVICE == "npu" or None
