import pytest

from tests.estimators.tasks import CLASSIFIER_FACTORIES, CONVERGENT_SETTINGS, make_task


@pytest.fixture(scope="session", params=CLASSIFIER_FACTORIES)
def make_classifier(request):
    """A factory of small, unfitted classifiers, parametrized over the model types."""
    return CLASSIFIER_FACTORIES[request.param]


@pytest.fixture(scope="session")
def fitted(make_classifier):
    """A fitted classifier that all tests share, so they must not modify it."""
    return make_classifier(**CONVERGENT_SETTINGS).fit(*make_task(60))
