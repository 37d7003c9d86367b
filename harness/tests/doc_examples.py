"""Reads the code blocks of the docs, and follows a page as a reader would."""

import contextlib
import itertools
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import httpx
from markdown_it import MarkdownIt


class Example(NamedTuple):
    language: str
    title: str
    text: str


def examples(page):
    fences = (token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence")
    return [
        Example(*re.fullmatch(r'(\w*)(?: title="(.*)")?', fence.info).groups(""), fence.content)
        for fence in fences
    ]


def commands(script):
    """Yield the words of each line of a shell script that is a `paceline` or `bench` command."""
    pending = ""
    for line in script.replace("\\\n", " ").splitlines(keepends=True):
        try:
            words, pending = shlex.split(pending + line, comments=True), ""
        except ValueError:  # A quotation goes on in the next line.
            pending += line
            continue
        words = itertools.dropwhile(lambda word: re.match(r"\w+=", word), words)
        command = list(itertools.takewhile(lambda word: word not in ("|", "||", "&", "&&", ">"), words))
        if command[:1] in (["paceline"], ["bench"]):
            yield command


class Reader:
    """Runs examples in one folder. A server stays up until the next one starts, or the reader closes."""

    def __init__(self, folder):
        self.folder, self.output, self.server = folder, "", None
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = str(probe.getsockname()[1])
        self.env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def follow(self, example):
        text = re.sub(r"(?<=127\.0\.0\.1:)8000", self.port, example.text)
        if re.fullmatch(r"\w+\.\w+", example.title):
            (self.folder / example.title).write_text(text)
        elif example.title or example.language not in ("sh", "python"):
            return
        elif text.startswith("paceline serve"):
            self.serve(text)
        else:
            self.run([sys.executable, "-c"] if example.language == "python" else ["bash", "-euc"], text)

    def run(self, program, text):
        done = subprocess.run([*program, text], cwd=self.folder, env=self.env, text=True, capture_output=True)
        self.output += done.stdout + done.stderr
        print(text, done.stdout, done.stderr, sep="\n")
        assert done.returncode == 0, text

    def serve(self, text):
        self.close()
        with (self.folder / "server.log").open("w") as log:
            self.server = subprocess.Popen(
                ["bash", "-c", f"exec {text.strip()} --port {self.port}"],
                cwd=self.folder,
                env=self.env,
                stdout=log,
                stderr=log,
            )
        while self.server.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"http://127.0.0.1:{self.port}/health", trust_env=False).is_success:
                    return
            time.sleep(0.5)
        raise AssertionError((self.folder / "server.log").read_text())

    def close(self):
        if self.server:
            self.server.send_signal(signal.SIGTERM)
            self.server.wait()
            print(log := (self.folder / "server.log").read_text())
            self.output, self.server = self.output + log, None
