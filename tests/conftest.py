import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # before torch loads: the tests' ranks share few cores

import pytest


def pytest_configure(config):
    """An older Python's fork server does not get our import path, and silently preloads less."""
    paths = [*config.getini("pythonpath"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and transformers. No garbage collection needs to walk their objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` is the folder of a tiny random model with a tokenizer."""
    from support.tiny import save_tiny_model

    folders = {}

    def folder(family="llama", **overrides):
        key = repr((family, sorted(overrides.items())))
        if key not in folders:
            folders[key] = save_tiny_model(tmp_path_factory.mktemp(family), family, **overrides)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """`tiny_vision(family)` is the folder of a tiny random vision-language model with its processor."""
    from support.tiny_vision import save_tiny_vision_model

    folders = {}

    def folder(family="qwen3_vl", **overrides):
        key = repr((family, sorted(overrides.items())))
        if key not in folders:
            folders[key] = save_tiny_vision_model(tmp_path_factory.mktemp(family), family, **overrides)
        return folders[key]

    return folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures and so a worker, as do all that need the slow import of one engine."""
    for item in items:
        engine = getattr(item, "callspec", None) and item.callspec.params.get("engine")
        shared = "sglang" if hasattr(item.module, "on_sglang_ranks") else item.module.__name__
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(engine if engine in ("sglang", "vllm") else shared))
