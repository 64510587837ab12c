"""Headless Chromium. With SCREENSHOTS set, the tests also take the manual's pictures."""

import os
from contextlib import contextmanager

from selenium import webdriver

from tests.support.fleet import ROOT
from tests.support.servers import need

_FLAGS = (
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
    *(
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ),
)


@contextmanager
def chromium(width, height):
    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium")
    for flag in (*_FLAGS, f"--window-size={width},{height}"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(need("chromedriver"))) as browser:
        yield browser


def photograph(browser, name):
    if os.environ.get("SCREENSHOTS"):
        browser.save_screenshot(ROOT / "docs" / name)
