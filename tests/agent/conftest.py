import tempfile
from importlib.util import find_spec

import pytest

from .router import Router


@pytest.fixture
def router():
    # Not under tmp_path: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="agent-") as folder:
        router = Router(folder)
        yield router
        router.close()


@pytest.fixture
def torch_extra():
    if not (find_spec("torch") and find_spec("huggingface_hub")):
        pytest.skip("needs the torch extra")
