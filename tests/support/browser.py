"""A headless Chromium, from the system's packages."""

import contextlib
import os
import re
import shutil
import subprocess

import pytest


@contextlib.contextmanager
def chromium(width=1366, height=900):
    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (binary and (driver := shutil.which("chromedriver"))):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    class Service(webdriver.ChromeService):
        def start(self):
            """On a port of its own choice: one chosen beforehand may be taken by another test."""
            for _ in range(5):  # it chooses for IPv6, and exits if IPv4 has that port taken
                command = [driver, "--port=0"]
                self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
                for line in self.process.stdout:
                    if found := re.search(r"successfully on port (\d+)", line):
                        self.port = int(found[1])
                        return
                self.process.communicate()
            raise RuntimeError("chromedriver does not start")

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync disable-dev-shm-usage hide-scrollbars"
    flags += f" window-size={width},{height}" + " no-sandbox" * (os.geteuid() == 0)
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, Service(driver)) as browser:
        yield browser
