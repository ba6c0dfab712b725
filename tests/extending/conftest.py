from tests.frameworks.conftest import _no_unexpected_warning  # noqa: F401
from tests.live.conftest import watch  # noqa: F401
