"""These tests need a CUDA build of torch, which tools/test-cuda-build.sh installs. They need no GPU."""

from pathlib import Path

HERE = Path(__file__).resolve().parent


def pytest_ignore_collect(collection_path, config):
    """Leaves the tests in this folder out, unless the command line names the folder or one of its files."""
    named = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    if not any(path.is_relative_to(HERE) for path in named):
        return True
    return None  # pytest's own rules decide
