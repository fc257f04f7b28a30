from tests.trust.conftest import held  # noqa: F401
