import pytest

from ..models import write_tiny_model


@pytest.fixture(scope="package")
def tiny_model(torch_extra, tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("tiny-model")))
