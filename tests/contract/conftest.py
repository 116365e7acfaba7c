import pytest

from contract.cases import Models


@pytest.fixture(scope="session")
def models(checkpoint, drafter_for, judge, tmp_path_factory):
    return Models(checkpoint, drafter_for, judge, tmp_path_factory)
