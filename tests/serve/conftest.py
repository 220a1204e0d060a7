import pytest

from qcc import llm
from tests.llm.conftest import shared_kernels  # noqa: F401
from tests.serve.servers import serving
from tests.support import scripts


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return scripts.write_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="package")
def base(folder, shared_kernels):  # noqa: F811
    return llm.load(folder, threads=1)


@pytest.fixture
def model(base):
    return scripts.with_template(base, tags=["<|im_start|>", "<|im_end|>"])


@pytest.fixture
def server(model):
    with serving(model) as made:
        yield made
