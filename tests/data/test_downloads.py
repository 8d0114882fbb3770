import functools
import hashlib
import http.server
import threading

import pytest

from fedjax_unlearn.data import downloads
from fedjax_unlearn.errors import InputError

CHECKSUMS = {"set.bin": hashlib.md5(b"sound").hexdigest()}


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDJAX_UNLEARN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_file_is_downloaded_once(tmp_path, url):
    (tmp_path / "set.bin").write_bytes(b"sound")
    downloads.fetch("set", url, CHECKSUMS)
    (tmp_path / "set.bin").unlink()
    assert (downloads.fetch("set", url, CHECKSUMS) / "set.bin").read_bytes() == b"sound"


@pytest.mark.parametrize(("content", "cause"), [(b"sou", "checksum"), (None, "HTTPError")])
def test_a_broken_download_says_what_to_put_where_and_leaves_nothing(tmp_path, url, content, cause):
    if content:
        (tmp_path / "set.bin").write_bytes(content)
    with pytest.raises(InputError, match=rf"set\.bin.*{cause}.*Put that file in .*cache.set"):
        downloads.fetch("set", url, CHECKSUMS)
    assert not list((tmp_path / "cache" / "set").iterdir())
