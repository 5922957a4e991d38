import pytest
from interpreted import interpreted


@pytest.fixture
def launched():
    """The test runs in Triton's interpreter. This lists the kernels that it has launched."""
    with interpreted() as names:
        yield names
