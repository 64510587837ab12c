"""Each example, run as its first lines say."""

import os
import shutil
import subprocess
import sys

from selenium.webdriver.common.by import By

from tests.support.browser import chromium, photograph
from tests.support.fleet import ROOT
from tests.support.servers import need
from tests.support.waiting import free_port, is_listening, until

MARKUP = "<img src=x onerror=document.title='run'><b>bold</b>"


def test_the_chat_page_survives_a_reload_and_its_servers_death(fleet, model, redis):
    def serve():
        options = ["--app-dir", "examples/chat", "--port", str(port)]
        web = fleet.start([sys.executable, "-m", "uvicorn", "app:app", *options])
        until(lambda: is_listening(port))
        return web

    def element(name):
        return browser.find_element(By.ID, name)

    def shows(*texts, note):
        read = "return [...log.children].map((each) => each.textContent)"
        until(lambda: (browser.execute_script(read), element("note").text) == ([*texts], note))

    port = free_port()
    web = serve()
    question, start = "What happens if I reload now?", "Nothing is lost. The answer is in Redis,"
    with chromium(720, 440) as browser:
        browser.get(f"http://127.0.0.1:{port}/")
        model.reply(start, after_pause=" so it goes on.")
        element("text").send_keys(f"{question}\n")
        shows(question, start, note="Writing…")
        browser.refresh()
        shows(question, start, note="Writing…")
        photograph(browser, "chat.png")
        web.kill()
        shows(question, start, note="Reconnecting…")
        model.resume()
        serve()
        shows(*(first := (question, f"{start} so it goes on.")), note="")

        model.reply(MARKUP, after_pause=" and more")
        element("text").send_keys("<i>Hi</i>\n")
        shows(*first, "<i>Hi</i>", MARKUP, note="Writing…")
        element("stop").click()
        shows(*first, "<i>Hi</i>", MARKUP, note="Stopped.")
        browser.refresh()
        shows(*first, "<i>Hi</i>", MARKUP, note="")
        assert (browser.find_elements(By.CSS_SELECTOR, "#log p *"), browser.title) == (
            [],
            "lmworker chat",
        )
    assert [len(request["messages"]) for request in model.requests] == [1, 3]
    assert redis.hgetall("lmworker:queue:lmworker:outcomes") == {"stop": "1", "cancelled": "1"}


def printed(fleet, command, **options):
    fleet.worker()
    environment = {**os.environ, "LMWORKER_REDIS_URL": fleet.url}
    return subprocess.check_output(command, env=environment, text=True, timeout=60, **options)


def test_the_stock_celery_client(fleet):
    hidden = "import runpy, sys; sys.modules['lmworker'] = None; runpy.run_path(sys.argv.pop(1))"
    output = printed(fleet, [sys.executable, "-c", hidden, ROOT / "examples/stock_celery.py", "Hi"])
    assert ("é" in output, output.endswith("\n[256 tokens]\n")) == (True, True)


def test_the_node_script(fleet, tmp_path):
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "node")
    subprocess.run([need("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
    output = printed(fleet, [need("node"), "stream.js", "Hi"], cwd=folder)
    assert ("é" in output, output.endswith("\n[256 tokens]\n")) == (True, True)
