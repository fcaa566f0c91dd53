import os
import random
import subprocess
from pathlib import PurePath

import pytest

from orchestrator.files.paths import is_secret, repository_root
from orchestrator.files.walk import Walk


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode())


@pytest.mark.slow
def test_walk_agrees_with_git_on_random_ignore_files(tmp_path):
    folders = ["", "a/", "b/", "a/b/", "a/b/a/", "b/d/"]
    make(tmp_path, {folder + name: "" for folder in folders for name in ("x.py", "y.txt", "f", "é z", "#c")})
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "nobody")}
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, env=environment, check=True)
    patterns = r"* */ ** a a/ /a b/ a/b a/* a/** a/**/ **/b a/**/f *.py /*.py f f/ d ?.txt [x-y].* [!x].* é* \#c #c [ /"
    patterns = [*patterns.split(), "x.py  ", "\\", "", "**/", "/*", "/**", "*/*"]
    chance = random.Random(1)
    for _ in range(150):
        rules = {
            f"{folder}.gitignore": chance.choice(["", "\ufeff"])
            + "".join(
                chance.choice(["", "", "!"]) + each + chance.choice(["\n", "\r\n"])
                for each in chance.sample(patterns, 3)
            )
            for folder in ("", "a/")
        }
        make(tmp_path, rules)
        listed = subprocess.check_output(
            ["git", "ls-files", "-oz", "--exclude-standard"], cwd=tmp_path, env=environment
        )
        assert sorted(Walk(tmp_path)) == sorted(listed.decode().split("\0")[:-1]), rules


def test_walk_is_shallow_first_and_passes_over_links_and_pipes(tmp_path):
    make(tmp_path, {"z": "", "a/b/c": "", "a/z": "", "b": "", ".git/HEAD": ""})
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "z")
    os.mkfifo(tmp_path / ".gitignore")
    assert list(Walk(tmp_path)) == ["b", "z", "a/z", "a/b/c"]
    assert list(Walk(tmp_path, skip=lambda path: path == "a/b")) == ["b", "z", "a/z"]


def test_rules_from_above_apply_unless_they_ignore_the_folder_itself(tmp_path):
    make(tmp_path, {".git/info/exclude": "*.tmp", ".gitignore": "/src/a\nbuild/**\nbuild"})
    make(tmp_path, dict.fromkeys(["src/a", "src/b", "src/c.tmp", "build/x"], ""))
    assert repository_root(tmp_path / "src") == tmp_path
    assert list(Walk(tmp_path / "src")) == ["b"]
    assert list(Walk(tmp_path / "build")) == ["x"]


@pytest.mark.parametrize(
    ("limits", "count", "stopped"),
    [({"max_files": 3}, 3, None), ({"max_files": 2}, 2, "max_files"), ({"max_seconds": -1}, 0, "max_seconds")],
)
def test_walk_says_when_it_stopped_early(tmp_path, limits, count, stopped):
    make(tmp_path, dict.fromkeys("abc", ""))
    files = Walk(tmp_path, **limits)
    assert (len(list(files)), files.stopped) == (count, stopped)


def test_pattern_with_many_stars_does_not_hang(tmp_path):
    make(tmp_path, {".gitignore": "*a" * 30 + "*b", "a" * 200: ""})
    assert list(Walk(tmp_path)) == [".gitignore", "a" * 200]


@pytest.mark.parametrize(
    "path",
    [".env", "a/.ENV.local", "prod.env", ".env~", "tls.KEY", "id_rsa", ".aws/config", ".npmrc", ".git/config"],
)
def test_secret_names(path):
    assert is_secret(PurePath(path))


@pytest.mark.parametrize("path", [".env.example", "env.py", "keys.py", "id_rsa.pub", "credentials.py", "config", "."])
def test_ordinary_names(path):
    assert not is_secret(PurePath(path))
