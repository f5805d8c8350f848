import pytest

from tests.mutations.faults import MUTATIONS


def test_every_mutation_still_fits_its_source_and_names_a_test(request):
    assert not {mutation.name: problem for mutation in MUTATIONS if (problem := mutation.problem())}
    # Only collection knows the ids of parameter sets, so they are checked where all tests are collected.
    config = request.config
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS and not is_filtered(config):
        collected = {item.nodeid for item in request.session.items}
        functions = {node.partition("[")[0] for node in collected}
        assert not {m.node for m in MUTATIONS if m.node.partition("[")[0] in functions} - collected


def is_filtered(config):
    """By an option that can leave out some of a test's parameter sets."""
    return any(config.getoption(name, None) for name in ("keyword", "lf", "deselect", "stepwise"))
