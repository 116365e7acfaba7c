"""Every clause of the contract, for every registered method."""

import pytest

from contract.cases import ROLES, SETTINGS
from contract.clauses import CLAUSES, check
from headlong.core.method import Role
from headlong.engine import registry

KNOWN_FAULTS = {
    ("gad++", "repeats_its_answer_from_the_prefix_cache"): (
        "Its answer depends on the drafts, and the target drafts for itself in the first pass only "
        "if the prompt is cached."
    ),
}


@pytest.mark.parametrize("clause", CLAUSES, ids=lambda clause: clause.__name__)
@pytest.mark.parametrize("method", registry.METHODS, ids=lambda method: method.name)
def test_method(method, clause, models, request):
    if reason := KNOWN_FAULTS.get((method.name, clause.__name__)):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    check(clause, method, models)


def test_the_tables_name_every_role_and_only_registered_methods():
    assert ROLES.keys() == set(Role)
    assert SETTINGS.keys() <= {method.name for method in registry.METHODS}
