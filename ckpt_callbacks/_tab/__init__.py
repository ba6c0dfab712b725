"""Our tab. TensorBoard imports this as it starts, so it must do next to nothing."""

from importlib import import_module
from typing import Any

from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin

_ROUTES = ("/index.js", "/runs", "/page")


class ParameterUpdates(TBPlugin):  # type: ignore[misc]
    """All else is imported on first use, where TensorBoard survives a failure."""

    plugin_name = "parameter_updates"

    def __init__(self, context: Any) -> None:
        self._context = context
        self._server: Any = None

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/index.js", tab_name="Parameter updates")

    def get_plugin_apps(self) -> dict[str, Any]:
        return dict.fromkeys(_ROUTES, lambda *request: self._loaded()(*request))

    def is_active(self) -> bool:
        return bool(self._loaded().has_records())

    def _loaded(self) -> Any:
        if self._server is None:
            self._server = import_module(f"{__name__}.server").Server(self._context.flags)
        return self._server
