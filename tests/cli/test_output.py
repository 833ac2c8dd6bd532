import os

from seatrial.cli.output import console


def test_progress_goes_on_when_its_reader_has_gone(monkeypatch):
    read, write = os.pipe()
    os.close(read)
    with os.fdopen(write, "w") as pipe:
        monkeypatch.setattr("sys.stderr", pipe)
        console(stderr=True).print("running")
        assert os.write(write, b"passed") == 6
