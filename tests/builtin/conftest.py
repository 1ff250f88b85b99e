from importlib.util import find_spec

import pytest

from ..models import write_tiny_model


@pytest.fixture(autouse=True, scope="package")
def torch_extra():
    if not (find_spec("torch") and find_spec("transformers")):
        pytest.skip("needs the torch extra")


@pytest.fixture(scope="package")
def tiny_model(torch_extra, tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("tiny-model")))
