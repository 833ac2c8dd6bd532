"""The tutorial runs as its page shows it, but on a free port.

A `python` block is the file that its first line names, and a `diff` block edits one. In a `console` block, each
command must print the lines below it, in order, where `…` stands for any text. A command that "keeps running"
gets a new terminal, which has the first one's folder and none of its variables. No terminal may show a warning.
"""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import psutil
import pytest

from tests.docs.pages import FENCE, TUTORIAL
from tests.helpers import kill_all, wait_for
from tests.installing import install

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def shows(output, lines):
    patterns = (re.escape(line).replace("…", ".*") + " *$" for line in lines)
    return re.search(r"(?m)^" + r"(?s:.*?)^".join(patterns), output)


def warnings_in(output):
    return re.findall(r"(?im)^.*warn.*", output)


def answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


class Reader:
    """A person who follows the page, with the programs of one environment."""

    def __init__(self, programs, folder, port):
        self.folder, self.logs, self.port = folder, folder, port
        self.env = os.environ | {"PREFECT_HOME": str(folder / "prefect"), "COLUMNS": "200"}
        self.env["PATH"] = f"{programs}{os.pathsep}{os.defpath}"
        del self.env["SEATRIAL_HOME"]
        self.exports, self.terminals = [], ExitStack()

    def save(self, text):
        self.file_of(text).write_text(text)

    def edit(self, text):
        [old], [new] = (re.findall(rf"(?m)^\{sign}(.*)", text) for sign in "-+")
        file = self.file_of(text)
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def file_of(self, text):
        return self.folder / text.splitlines()[0].removeprefix("# ")

    def type(self, text):
        for entry in re.split(r"(?m)^\$ ", text.replace("4200", str(self.port)))[1:]:
            command, *lines = entry.splitlines()
            if command.startswith("cd "):
                self.folder /= command.removeprefix("cd ")
            elif command.startswith("export "):
                self.exports.append(command)
            elif command.endswith("# keeps running"):
                self.start(command, lines)
            else:
                self.run(command, lines)

    def run(self, command, lines):
        script = "\n".join([*self.exports, f"{command} 2>&1"])
        ended = subprocess.run(
            ["bash", "-c", script], cwd=self.folder, env=self.env, stdout=subprocess.PIPE, text=True
        )
        print(f"$ {command}\n{ended.stdout}")
        assert shows(ended.stdout, lines), command
        assert not warnings_in(ended.stdout), command
        assert ended.returncode == any(line.startswith("failed ") for line in lines), command

    def start(self, command, lines):
        log = self.logs / ("server.log" if "server start" in command else "worker.log")
        with log.open("wb") as file:
            process = subprocess.Popen(
                ["bash", "-c", command], cwd=self.folder, env=self.env, stdout=file, stderr=file
            )
        self.terminals.callback(process.wait)
        self.terminals.callback(lambda: kill_all([*psutil.Process(process.pid).children(True), process]))
        wait_for(lambda: shows(log.read_text(), lines), f"{lines} in {log}", 300)
        wait_for(lambda: answers(f"http://127.0.0.1:{self.port}/api/health"), "the server", 300)

    def close(self):
        self.terminals.close()


@pytest.mark.parametrize(
    "source",
    ["checkout", pytest.param("wheel", marks=pytest.mark.long), pytest.param("git", marks=pytest.mark.long)],
)
def test_the_tutorial_runs(source, tmp_path):
    programs = Path(sys.executable).parent if source == "checkout" else install(source, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with closing(Reader(programs, tmp_path, port)) as reader:
        actions = {"python": reader.save, "diff": reader.edit, "console": reader.type}
        (installing, _), *steps = FENCE.findall(TUTORIAL.read_text())
        assert installing == "sh"
        for language, text in steps:
            actions[language](text)
        for name in ("server.log", "worker.log"):
            assert not warnings_in((tmp_path / name).read_text()), name

        # The deployed run went to the history that the reader's commands read, and the night's run is due.
        reader.run("seatrial history -k imports", ["… imports  passed …"] * 3)
        scheduled = {"flows": {"name": {"any_": ["nightly"]}}}
        scheduled["flow_runs"] = {"state": {"type": {"any_": ["SCHEDULED"]}}}
        url = f"http://127.0.0.1:{port}/api/flow_runs/filter"
        runs = wait_for(lambda: httpx.post(url, json=scheduled, timeout=60).json(), "the scheduler")
        assert {run["expected_start_time"][11:16] for run in runs} == {"04:00"}
