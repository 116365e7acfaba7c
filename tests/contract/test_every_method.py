"""Every clause of the contract, for every registered method."""

import pytest

from contract.cases import ROLES, SETTINGS
from contract.clauses import CLAUSES, check
from headlong.core.method import Role
from headlong.engine import registry


@pytest.mark.parametrize("clause", CLAUSES, ids=lambda clause: clause.__name__)
@pytest.mark.parametrize("method", registry.METHODS, ids=lambda method: method.name)
def test_method(method, clause, models):
    check(clause, method, models)


def test_the_tables_name_every_role_and_only_registered_methods():
    assert ROLES.keys() == set(Role)
    assert SETTINGS.keys() <= {method.name for method in registry.METHODS}
