import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from encoders import Builder, assert_close, encoder, on_ort, tokens

import shoal
from shoal.backends.cpu.language import host
from shoal.base.cache import KINDS, Cache
from shoal.base.notes import warn_once

FEED = tokens(2, 9)


@pytest.fixture(scope="module")
def filled(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    shoal.InferenceSession(model, cache_dir=folder).tune([FEED], budget=60)
    assert all(any((folder / kind).iterdir()) for kind in KINDS)
    return folder


def check(model, folder):
    session = shoal.InferenceSession(model, cache_dir=folder)
    assert_close(session.run(None, FEED)[0], on_ort(model, FEED)[0])
    return session


def flip_a_bit(files):
    for file in files:
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)


def cut_short(files):
    for number, file in enumerate(files):
        os.truncate(file, number % 3 * file.stat().st_size // 3)


def swap(files):
    contents = [file.read_bytes() for file in files]
    for file, content in zip(files, [b"\x80\x04a pickle", *contents], strict=False):
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("plans", flip_a_bit),
        ("constants", flip_a_bit),
        ("constants", swap),
        ("kernels", swap),
        ("*", cut_short),
        ("tuning", flip_a_bit),
    ],
)
@pytest.mark.long
def test_a_damaged_entry_is_a_miss(model, filled, tmp_path, kind, damage):
    folder = shutil.copytree(filled, tmp_path / "cache")
    damage(sorted(folder.glob(f"{kind}/*")))
    assert ("tuned for" in check(model, folder).explain()) == (kind not in ("*", "tuning"))


def test_other_weights_share_kernels_and_tuning_but_not_answers(filled, tmp_path):
    folder = shutil.copytree(filled, tmp_path / "cache")
    assert "tuned for" in check(encoder(seed=9), folder).explain()
    assert sorted(os.listdir(folder / "kernels")) == sorted(os.listdir(filled / "kernels"))


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("shoal.runtime.engine.host", lambda: replace(host(), lanes=4 if host().lanes > 4 else 8)),
        ("shoal.backends.cpu.loading.objects.compiler_version", lambda: "a later LLVM"),
    ],
)
def test_another_cpu_or_compiler_reuses_no_code_or_tuning(
    model, filled, tmp_path, monkeypatch, name, other
):
    folder = shutil.copytree(filled, tmp_path / "cache")
    monkeypatch.setattr(name, other)
    assert "tuned for" not in check(model, folder).explain()
    assert len(os.listdir(folder / "kernels")) > len(os.listdir(filled / "kernels"))


def test_a_cache_that_cannot_be_written_is_only_slower(model, tmp_path):
    (tmp_path / "file").touch()
    assert "generated" in check(model, tmp_path / "file/cache").explain()


@pytest.mark.long
def test_processes_may_fill_and_empty_one_cache_at_once(tmp_path):
    b = Builder()
    model = b.model(y=b.MatMul(b.input("x", ["n", 1]), [[2.0, 3.0]]))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    program = """if True:
        import shoal, shoal.base.cache
        for i in range(12):
            session = shoal.InferenceSession("m.onnx", cache_dir="cache", threads=1)
            assert session.run(None, {"x": [[i]]})[0].tolist() == [[2 * i, 3 * i]]
            if i % 3 == 0:
                shoal.base.cache.Cache("cache").prune(None)
    """
    children = [subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path) for _ in range(3)]
    assert [child.wait(120) for child in children] == [0, 0, 0]


def test_pruning_goes_by_last_use_and_spares_strangers(tmp_path):
    cache, (used, unused) = Cache(tmp_path), ("a" * 32, "b" * 32)
    for name in (used, unused, "notes.txt"):
        cache.put("plans", name, b"content")
        os.utime(tmp_path / "plans" / name, (0, 0))
    assert bytes(cache.get("plans", used)) == b"content"
    assert cache.prune(30)[0] == 1
    assert sorted(os.listdir(tmp_path / "plans")) == [used, "notes.txt"]
    assert cache.prune(None)[0] == 1


NOBODY = 65534
KEY = "a" * 32
ENTRY = f"kernels/{KEY}"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture
def shared(tmp_path):
    cache = Cache(tmp_path / "cache")
    cache.put("kernels", KEY, b"code")
    cache.folder.chmod(0o755)
    warn_once.cache_clear()
    return cache


@pytest.mark.parametrize("part", [".", "kernels", ENTRY])
@pytest.mark.parametrize(
    ("mode", "owner", "group"),
    [
        (0o777, -1, -1),
        pytest.param(0o755, NOBODY, -1, marks=as_root),
        pytest.param(0o775, -1, NOBODY, marks=as_root),
    ],
)
def test_what_another_user_could_have_written_is_a_miss(shared, caplog, part, mode, owner, group):
    os.chmod(shared.folder / part, mode)
    os.chown(shared.folder / part, owner, group)
    assert [shared.get("kernels", KEY), Cache(shared.folder).get("kernels", KEY)] == [None, None]
    [warning] = caplog.messages
    assert "another user could have written" in warning


@as_root
@pytest.mark.parametrize("mode", [0o555, 0o1777])
def test_a_cache_that_root_prepared_serves_other_users(shared, monkeypatch, caplog, mode):
    (shared.folder / ENTRY).chmod(0o444)
    shared.folder.chmod(mode)
    monkeypatch.setattr(os, "geteuid", lambda: NOBODY)
    assert bytes(shared.get("kernels", KEY)) == b"code"
    assert not caplog.messages


def test_a_lax_umask_does_not_open_the_cache(tmp_path):
    before = os.umask(0)
    try:
        (tmp_path / "cache").mkdir(0o755)
        Cache(tmp_path / "cache").put("kernels", KEY, b"code")
    finally:
        os.umask(before)
    assert bytes(Cache(tmp_path / "cache").get("kernels", KEY)) == b"code"


def test_an_open_cache_is_only_slower(model, filled, tmp_path, caplog):
    folder = shutil.copytree(filled, tmp_path / "cache")
    folder.chmod(0o777)
    assert "tuned for" not in check(model, folder).explain()
    assert len(caplog.messages) == 1
    assert not Cache(folder).model_folder(KEY).is_relative_to(folder)
