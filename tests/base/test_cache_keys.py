import shutil
from pathlib import Path

import pytest

import shoal
from shoal.base import cache

SOURCE = Path(shoal.__file__).parent
# Any other package, and so any new one, must count towards the cache's keys.
NOT_COMPUTING = {
    *("batching", "cli", "cluster", "editing", "group", "inspection", "job"),
    *("pipeline", "serve", "session", "sharding", "tables", "tasks"),
}
PACKAGES = {file.parent.name for file in SOURCE.glob("*/__init__.py")}


@pytest.mark.parametrize("package", sorted(PACKAGES - NOT_COMPUTING))
def test_a_change_to_any_file_that_computes_changes_the_key(package, tmp_path, monkeypatch):
    copy = shutil.copytree(SOURCE, tmp_path / "shoal", ignore=shutil.ignore_patterns("*.pyc"))
    keys = [cache.key_of()]
    monkeypatch.setattr(cache, "__file__", copy / Path(cache.__file__).relative_to(SOURCE))
    monkeypatch.setattr(cache, "code_digest", cache.code_digest.__wrapped__)
    assert cache.key_of() == keys[0]
    for file in (copy / package).rglob("*.py"):
        file.write_bytes(file.read_bytes() + b"# changed\n")
        keys.append(cache.key_of())
        assert keys[-1] != keys[-2], file
