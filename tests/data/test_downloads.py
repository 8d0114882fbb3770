import functools
import hashlib
import http.server
import threading
from types import SimpleNamespace

import pytest

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data import sources

CHECKSUMS = {"set.bin": hashlib.md5(b"sound").hexdigest()}


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDJAX_UNLEARN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_file_is_downloaded_once(tmp_path, url):
    (tmp_path / "set.bin").write_bytes(b"sound")
    sources.fetch("set", url, CHECKSUMS)
    (tmp_path / "set.bin").unlink()
    assert (sources.fetch("set", url, CHECKSUMS) / "set.bin").read_bytes() == b"sound"


@pytest.mark.parametrize(("content", "cause"), [(b"sou", "checksum"), (None, "HTTPError")])
def test_a_broken_download_says_what_to_put_where_and_leaves_nothing(tmp_path, url, content, cause):
    if content:
        (tmp_path / "set.bin").write_bytes(content)
    with pytest.raises(InputError, match=rf"set\.bin.*{cause}.*Put that file in .*cache.set"):
        sources.fetch("set", url, CHECKSUMS)
    assert not list((tmp_path / "cache" / "set").iterdir())


def test_a_failed_download_is_tried_again_and_shows_its_progress(
    tmp_path, url, monkeypatch, caplog
):
    def mend(seconds):
        (tmp_path / "set.bin").write_bytes(b"sound")

    monkeypatch.setattr("pooch.core.time.sleep", mend)
    monkeypatch.setattr(sources, "_SECONDS_BETWEEN_LINES", 0)
    caplog.set_level("INFO", "fedjax_unlearn")
    assert (sources.fetch("set", url, CHECKSUMS) / "set.bin").read_bytes() == b"sound"
    assert "Downloading set.bin: 5 bytes of 5 bytes." in caplog.text
