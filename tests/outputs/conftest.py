import shutil

import pytest

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


# Module scope: while playwright is open its event loop counts as running in this thread, which
# breaks `asyncio.run` in any other test.
@pytest.fixture(scope="module")
def browser():
    """Headless Chromium from PATH, as a playwright `Browser`."""
    sync_api = pytest.importorskip("playwright.sync_api")
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    if executable is None:
        pytest.skip("needs Chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page, and afterwards checks that it logged no error and asked for nothing."""
    pages, problems = [], []

    def open_page(source, **options):
        path = tmp_path / f"report-{len(pages)}.html"
        path.write_text(source, encoding="utf-8")
        page = browser.new_page(offline=True, **options)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda sent: sent.url == path.as_uri() or problems.append(sent.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []
