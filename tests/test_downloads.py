"""Downloads and archives, against servers on this machine."""

import hashlib
import io
import os
import pickle
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gdown
import numpy as np
import pytest
from torchvision.datasets import CIFAR100

from protect.cli import main
from protect.datasets import cifar, coop, downloads, published
from protect.datasets.downloads import download, unpack
from protect.datasets.published import Published
from tests.support import serving, write_dataset
from tests.test_datasets import build


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def test_published_files_download_once_and_are_checked(shared, tmp_path, monkeypatch):
    shutil.copytree(shared / "protect/cifar100", tmp_path / "server/cifar100", copy_function=shutil.copyfile)
    (tmp_path / "server/cifar100/treecuts_25_multi.pkl").write_bytes(b"tampered")
    with serving(tmp_path / "server") as (address, requests):
        monkeypatch.setattr(published, "SOURCE", address)
        Published(tmp_path, "cifar100")
        files = Published(tmp_path, "cifar100")
        assert requests == ["/cifar100/tree.npy"]
        with pytest.raises(OSError, match="wrong checksum"):
            files.cuts(25)
        with pytest.raises(OSError, match=f"tree.npy.*put it in {tmp_path}/protect/sun"):
            Published(tmp_path, "sun")
    assert visible(tmp_path / "protect/cifar100") == ["tree.npy"]


@pytest.mark.parametrize(("mirror", "asked"), [("copy", ["/copy"]), ("altered", ["/altered", "/original"])])
def test_cifar_comes_from_the_mirror_only_if_it_is_the_original(tmp_path, monkeypatch, mirror, asked):
    images = {
        "data": np.arange(2 * 3072).astype(np.uint8).reshape(2, -1),
        "fine_labels": [1, 0],
        "filenames": ["b.png", "a.png"],
    }
    members = {"train": images, "test": images, "meta": {"fine_label_names": ["apple", "bear"]}}
    sums = {}
    with tarfile.open(tmp_path / "original", "w:gz") as archive:
        for name, content in members.items():
            info, packed = tarfile.TarInfo(f"{CIFAR100.base_folder}/{name}"), pickle.dumps(content)
            info.size, sums[name] = len(packed), hashlib.md5(packed).hexdigest()
            archive.addfile(info, io.BytesIO(packed))
    shutil.copy(tmp_path / "original", tmp_path / "copy")
    (tmp_path / "altered").write_text("something else")
    with serving(tmp_path) as (address, requests):
        monkeypatch.setattr(cifar, "MIRROR", f"{address}/{mirror}")
        changes = {
            "url": f"{address}/original",
            "tgz_md5": hashlib.md5((tmp_path / "original").read_bytes()).hexdigest(),
            "train_list": [["train", sums["train"]]],
            "test_list": [["test", sums["test"]]],
            "meta": CIFAR100.meta | {"md5": sums["meta"]},
        }
        for name, value in changes.items():
            monkeypatch.setattr(CIFAR100, name, value)
        cifar.Cifar100.download(tmp_path / "data")
    assert requests == asked
    found = sorted(str(path.relative_to(tmp_path / "data/cifar100")) for path in (tmp_path / "data").rglob("*.png"))
    assert found == ["test/apple/a.png", "test/bear/b.png", "train/apple/a.png", "train/bear/b.png"]


def test_the_download_command(tmp_path, monkeypatch, capsys):
    source = write_dataset(tmp_path / "server", "dtd", "images", "DescribableTextures")
    shutil.make_archive(source / "pictures", "gztar", source, "dtd")
    shutil.copy(source / "dtd/split_zhou_DescribableTextures.json", source / coop.DescribableTextures.split_id)
    with serving(source) as (address, _):
        monkeypatch.setattr(coop, "DRIVE_URL", address + "/{}")
        archive = replace(coop.DescribableTextures.archive, url=f"{address}/pictures.tar.gz", checksum=None)
        monkeypatch.setattr(coop.DescribableTextures, "archive", archive)
        assert main(["download", "stanford_cars", "dtd", "--root", str(tmp_path / "data")]) == 1
    assert "split_zhou_StanfordCars.json" in capsys.readouterr().err
    assert all(os.path.exists(item.impath) for item in build(tmp_path / "data", "DescribableTextures").test)


def test_an_archive_stays_inside_its_folder(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../escaped"), io.BytesIO())
    with pytest.raises(ValueError, match="Cannot unpack"):
        unpack(tmp_path / "a.tar", "images", tmp_path / "images")
    assert visible(tmp_path) == ["a.tar"]


def test_a_dropped_download_goes_on_from_what_arrived(tmp_path, monkeypatch):
    content, ranges = os.urandom(2_000_000), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
            ranges.append(start)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(content) - start)
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
            self.end_headers()
            self.wfile.write(content[start:] if start else content[:1_500_000])

    monkeypatch.setattr(downloads, "RETRIES", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        arguments = (
            f"http://127.0.0.1:{server.server_port}/a",
            tmp_path / "a",
            f"md5:{hashlib.md5(content).hexdigest()}",
        )
        with pytest.raises(OSError, match="Repeat the command to go on"):
            download(*arguments)
        assert visible(tmp_path) == []
        download(*arguments)
        server.shutdown()
    assert ranges[-1] >= 1_000_000
    assert (os.listdir(tmp_path), (tmp_path / "a").read_bytes()) == (["a"], content)


def test_jobs_side_by_side_download_and_unpack_once(tmp_path):
    source = write_dataset(tmp_path / "server")
    shutil.make_archive(source / "a", "gztar", source, "caltech-101")

    def fetch(address):
        download(f"{address}/a.tar.gz", tmp_path / "data/a.tar.gz")
        unpack(tmp_path / "data/a.tar.gz", "caltech-101", tmp_path / "data/images")

    with serving(source) as (address, requests), ThreadPoolExecutor(3) as pool:
        list(pool.map(fetch, [address] * 3))
    assert requests == ["/a.tar.gz"]
    assert len(list((tmp_path / "data/images").rglob("*.png"))) == 72


def test_a_refusal_keeps_its_whole_reason(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise gdown.exceptions.FileURLRetrievalError(f"Failed:\n\n\t{'Sorry. ' * 30}\n\tThe quota is used up.")

    monkeypatch.setattr(gdown, "download", refuse)
    with pytest.raises(OSError, match=r"Sorry\. The quota is used up"):
        download("unused", tmp_path / "a")


def test_sun397_says_what_to_get_and_unpacks_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gdown, "download", lambda url, *_, **__: pytest.fail(f"asked for {url}"))
    write_dataset(tmp_path, "sun397", "SUN397", "SUN397")
    (tmp_path / "sun397/SUN397").rename(tmp_path / "SUN397")
    assert main(["download", "sun", "--root", str(tmp_path)]) == 1
    message = capsys.readouterr().err
    assert "Put a copy of SUN397.tar.gz" in message
    assert "http" not in message
    shutil.make_archive(tmp_path / "SUN397", "gztar", tmp_path, "SUN397")
    assert main(["download", "sun397", "--root", str(tmp_path)]) == 0
    assert all(os.path.exists(item.impath) for item in build(tmp_path, "SUN397").test)
