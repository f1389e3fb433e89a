"""The manual builds as a site, whose navigation and search work in a browser."""

import html
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from docs import manual
from support import require


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build is strict: it fails on a broken link, and on a page that the navigation lacks."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder]
    done = subprocess.run(command, cwd=manual.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_site_shows_every_block_of_code(site):
    """MkDocs reads Markdown in its own way, and would show a block that it misses as prose."""
    for page in manual.PAGES:
        name = {"README": "index"}.get(page.stem, page.stem.lower())
        shown = re.findall(r"<pre><code.*?>(.*?)</code>", (site / f"{name}.html").read_text(), re.S)
        assert list(map(html.unescape, shown)) == [block.text for block in manual.blocks(page)]


@pytest.fixture
def address(site):
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def browser():
    from selenium import webdriver

    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    require(chromium and chromedriver, "needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.add_argument("--headless")
    options.add_argument("--window-size=1280,1600")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.add_argument("--no-proxy-server")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it.
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:
        driver.implicitly_wait(120)
        yield driver


@pytest.mark.full
def test_a_reader_can_navigate_and_search(browser, address):
    def click(within, text):
        browser.find_element("xpath", f"//*[{within}]//a[contains(., '{text}')]").click()

    def expect_heading(text):
        browser.find_element("xpath", f"//h1[contains(., '{text}')]")

    browser.get(address)
    click("@role='navigation'", "Glossary")
    expect_heading("Glossary")

    browser.get(address)
    click("@role='main'", "trainer.py")
    expect_heading("examples/trainer.py")

    browser.find_element("name", "q").send_keys("preemption\n")
    click("@id='mkdocs-search-results'", "Spot preemption and recovery")
    expect_heading("Spot preemption and recovery")
