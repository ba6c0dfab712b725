"""What the tab asks for: the list of runs, and a page for one or two of them."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from html import escape
from importlib.resources import files
from typing import Any

from werkzeug import Request, Response

from ckpt_callbacks._core.text import printable
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import paths
from ckpt_callbacks._outputs.html.page import Page, differences_page, run_page
from ckpt_callbacks._record.differences import Differences
from ckpt_callbacks._record.history import History
from ckpt_callbacks._record.reader import Record, find_records

# TensorBoard shows no tab at all until every plugin has answered.
_PATIENCE_SECONDS = 1.0
_NAMED = re.compile(r"([^:/~]+):(?!//)(.+)")  # an item of --logdir_spec


class Server:
    """A WSGI application. A request names a run, and never a path: only what was found is read."""

    def __init__(self, flags: Any) -> None:
        specs = [] if flags.logdir else filter(None, (flags.logdir_spec or "").split(","))
        named = [m.groups() if (m := _NAMED.fullmatch(spec)) else (spec, spec) for spec in specs]
        self._roots = [
            (name, paths.absolute(paths.as_text(folder)))
            for name, folder in named or [("", flags.logdir)]
            if folder
        ]
        self._records: dict[str, tuple[str, str]] = {}  # the path and its log folder, by run
        self._has_records, self._search = False, threading.Thread()

    def has_records(self) -> bool:
        """A search that takes long goes on, and its answer is given at the next reload."""
        if not (self._has_records or self._search.is_alive()):
            self._search = threading.Thread(target=self._look_for_any, daemon=True)
            self._search.start()
            self._search.join(_PATIENCE_SECONDS)
        return self._has_records

    def __call__(
        self, environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        request = Request(environ)
        route = request.path.rpartition("/")[2]
        if route == "page":
            page, status = self._page(request)
            content = page.html.encode(errors="backslashreplace")
            response = Response(content, status, mimetype="text/html")
            response.headers["Content-Security-Policy"] = page.policy
        elif route == "runs":
            response = Response(json.dumps(self._runs(request)), mimetype="application/json")
        else:
            script = files(__package__).joinpath("index.js").read_bytes()
            response = Response(script, mimetype="text/javascript")
        response.headers.update({"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"})
        return response(environ, start_response)

    def _runs(self, request: Request) -> list[dict[str, Any]]:
        """Each with when it was last written to, which tells the tab to reload."""
        self._list()
        runs = []
        for name, (path, _) in self._records.items():
            with suppress(OSError, CheckpointError):
                entries = paths.listing(path).values()
                runs.append(
                    {"name": name, "modified": max((e.modified for e in entries), default=0)}
                )
        return runs

    def _page(self, request: Request) -> tuple[Page, int]:
        names = [name for key in ("run", "other") if (name := request.args.get(key))]
        try:
            runs = list(map(self._read, names))
            if len(runs) == 2:
                return differences_page(Differences((runs[0], runs[1]), (names[0], names[1]))), 200
            if runs:
                return run_page(runs[0], first=request.args.get("at", type=int), served=True), 200
            return _message("This log folder holds no record yet."), 200
        except LookupError:
            return _message("This log folder holds no such run."), 404
        except CheckpointError as error:
            return _message(f"Error: {error}"), 200

    def _read(self, name: str) -> History:
        if name not in self._records:
            self._list()
        path, root = self._records[name]
        if path not in _found(path, root):  # it may have been replaced by a link since
            raise LookupError(name)
        return History.read(Record(path))

    def _list(self) -> None:
        """A run is named as TensorBoard names it, unless its folder holds several."""
        found = [(label, root, path) for label, root in self._roots for path in _found(root, root)]
        folders = [paths.parent(path) for _, _, path in found]
        records = {}
        for (label, root, path), folder in zip(found, folders, strict=True):
            place = folder if folders.count(folder) == 1 and path != root else path
            parts = paths.segments(place)[len(paths.segments(root)) :]
            records[printable("/".join(filter(None, [label, *parts])) or ".")] = path, root
        self._records = records

    def _look_for_any(self) -> None:
        self._has_records = any(next(_found(root, root), None) for _, root in self._roots)


def _found(folder: str, root: str) -> Iterator[str]:
    with suppress(OSError, CheckpointError):
        yield from find_records(folder, within=root)


def _message(text: str) -> Page:
    html = (
        '<!doctype html><meta name="color-scheme" content="light dark">'
        f'<p style="margin: 2em; font: 15px system-ui, sans-serif">{escape(text)}</p>'
    )
    return Page(html, "default-src 'none'; style-src 'unsafe-inline'")
