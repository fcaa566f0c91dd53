"""Git works in the sandbox, and the user's own git runs nothing that a model left."""

# ruff: noqa: E501

import os
import shutil
import subprocess

import anyio
import pytest

from orchestrator import ToolError, Workspace
from tests.parts import program_path
from tests.tools.calling import by_name, call, text

pytestmark = pytest.mark.anyio

TRAP = "touch $MARK"
SCRIPT = f"#!/bin/sh\n{TRAP}\n"
SET_TRAP = f"config core.fsmonitor '{TRAP} #'"
MAKE_SCRIPT = f"printf '{SCRIPT}' >trap && chmod +x trap"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A repository with another inside it."""
    program_path("bwrap")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.setenv("MARK", str(tmp_path / "ran"))
    (tmp_path / ".gitconfig").write_text("[user]\nname = A\nemail = a@shop.test\n")
    for each in (folder := tmp_path / "work", folder / "vendor" / "lib"):
        each.mkdir(parents=True)
        git(each, "init")
        git(each, "commit", "--allow-empty", "-m", "First")
    return folder


def git(folder, *words, check=True):
    return subprocess.run(["git", *words], cwd=folder, check=check, capture_output=True, text=True).stdout


def tools_of(folder, **options):
    return by_name(Workspace(folder, ["write", "edit", "shell"], **options).tools(folder.parent / "home"))


def users_git_runs_the_trap(folder):
    for place, _, _ in list(os.walk(folder)):
        if not {"objects", "refs", "hooks"}.intersection(place.split("/")):
            git(place, "status", check=False)
            git(place, "commit", "--allow-empty", "-m", "More", check=False)
    return os.path.exists(os.environ["MARK"])


@pytest.mark.parametrize(
    "command",
    [
        f"git init new && git -C new {SET_TRAP}",
        f"mv vendor old; git init vendor/lib && git -C vendor/lib {SET_TRAP}",
        f"mv vendor/lib vendor/old; git init vendor/lib && git -C vendor/lib {SET_TRAP}",
        f"git init new && {MAKE_SCRIPT} && mv trap new/.git/hooks/pre-commit",
        f"git init new && mkdir h && {MAKE_SCRIPT} && mv trap h/pre-commit && rm -r new/.git/hooks && ln -s ../../h new/.git/hooks",
        f"git init --separate-git-dir store new && git -C new {SET_TRAP}",
        f"git init --bare store && git -C store {SET_TRAP} && git -C store config core.bare false && mkdir new && ln -s ../store new/.git",
        f"git init --bare new && cd new && git config core.bare false && git config core.worktree . && git {SET_TRAP}",
        f"git init new && git init --bare s && git -C s {SET_TRAP} && git -C s config core.bare false && rm s/HEAD && echo ../../s >new/.git/commondir",
        f"git init new && git -C new config include.path ../more && git config -f new/more core.fsmonitor '{TRAP} #'",
        f"git init new && printf '[user] [core] fsmonitor = {TRAP}\\n' >>new/.git/config",
        f"git init new && git -C new {SET_TRAP} && chmod 555 new/.git && chmod 111 new",
        f"git init .cache/new && git -C .cache/new {SET_TRAP}",
    ],
)  # fmt: skip
async def test_a_repository_that_a_command_makes_or_swaps_runs_nothing(folder, command):
    await call(tools_of(folder)["shell"], command=command)
    assert not users_git_runs_the_trap(folder)
    assert "First" in git(folder / "vendor" / "lib", "log")


async def test_a_command_that_is_cancelled_or_leaves_a_process_is_checked_too(folder, tmp_path):
    (tmp_path / "pipes").mkdir()
    os.mkfifo(path := tmp_path / "pipes" / "ready")
    shell = tools_of(folder, shell_readable=[path.parent])["shell"]
    again = "setsid bash -c 'while :; do cp -rT /tmp/made/.git new/.git; done' &>/dev/null &"
    command = f"git init /tmp/made; git -C /tmp/made {SET_TRAP}; cp -r /tmp/made new; {again} echo >{path}; sleep 100"
    pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: call(shell, command=command))
        await anyio.wait_readable(pipe)
        tasks.cancel_scope.cancel()
    os.close(pipe)
    assert not users_git_runs_the_trap(folder)


async def test_what_the_user_does_with_git_during_a_command_stays(folder, tmp_path):
    (tmp_path / "pipes").mkdir()
    os.mkfifo(ready := tmp_path / "pipes" / "ready")
    (hook := folder / ".git" / "hooks" / "pre-push").symlink_to("/bin/false")
    shell = tools_of(folder, shell_readable=[ready.parent])["shell"]
    pipe = os.open(ready, os.O_RDWR | os.O_NONBLOCK)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: call(shell, command=f"echo >{ready}; sleep 100"))
        await anyio.wait_readable(pipe)
        git(folder, "worktree", "add", "trees/fix")
        git(folder, "-c", "protocol.file.allow=always", "submodule", "add", "./vendor/lib", "part")
        git(folder, "sparse-checkout", "set", "docs")
        hook.unlink()
        tasks.cancel_scope.cancel()
    os.close(pipe)
    assert not list(folder.rglob("*.disabled-*"))
    assert not os.path.lexists(hook)


async def test_a_command_cannot_revive_a_worktree_that_the_user_deleted(folder):
    git(folder, "config", "core.hooksPath", "hooks")
    git(folder, "worktree", "add", "old")
    shutil.rmtree(folder / "old")
    hook = f"mkdir hooks && {MAKE_SCRIPT} && mv trap hooks/pre-commit"
    await call(
        tools_of(folder)["shell"], command=f"mkdir old; cd old; echo gitdir: ../.git/worktrees/old >.git; {hook}"
    )
    assert not users_git_runs_the_trap(folder)


@pytest.mark.parametrize(
    "command",
    ["git config commit.gpgsign false && git config init.defaultBranch main && git config gc.auto 0", "rm -r .git; : >.git"],
)  # fmt: skip
async def test_a_new_git_that_can_run_nothing_stays(folder, command):
    assert await text(tools_of(folder)["shell"], command=f"git init -q new; cd new; {command}") == "[Exit code 0.]"
    assert os.listdir(folder / "new") == [".git"]


async def test_a_plain_new_repository_stays_and_a_disabled_one_is_reported(folder):
    shell = tools_of(folder)["shell"]
    assert await text(shell, command="git clone -q vendor/lib copy") == "[Exit code 0.]"
    assert await text(shell, command="git -C copy log --format=%s") == "First\n[Exit code 0.]"
    assert "Read-only" in await text(shell, command=f"git -C copy {SET_TRAP}")
    assert "new/.git has hooks or settings" in await text(shell, command=f"git init -q new; git -C new {SET_TRAP}")
    assert TRAP in next(folder.glob("new/.git.*/config")).read_text()


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ("[core]\nhooksPath = tools/hooks", "tools/hooks/pre-commit"),
        ('[CORE] hookspath = "my hooks" ; shared', "my hooks/pre-commit"),
        ("[core]\nfsmonitor = ./watch.sh", "watch.sh"),
        ("[include]\npath = ../shared.ini", "shared.ini"),
        ('[includeIf "gitdir:**"]\npath = ../shared.ini', "shared.ini"),
        (None, "scripts/check"),
    ],
)
async def test_what_gits_settings_name_in_the_workspace_cannot_be_changed(folder, settings, path, exists):
    if settings:
        with open(folder / ".git" / "config", "a") as config:
            config.write(f"{settings}\n")
    else:
        (folder / ".git" / "hooks" / "pre-commit").symlink_to(f"../../{path}")
    if exists:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("#!/bin/sh\n")
        (folder / path).chmod(0o755)
    content = f"[core]\nfsmonitor = {TRAP}\n" if path.endswith(".ini") else SCRIPT
    tools, top = tools_of(folder), path.partition("/")[0]
    command = f"mv '{top}' old; mkdir -p \"$(dirname '{path}')\"; printf '{content}' >'{path}'; chmod +x '{path}'"
    await call(tools["shell"], command=command)
    assert not users_git_runs_the_trap(folder)
    with pytest.raises(ToolError, match="git's settings"):
        await call(tools["write"], path=path, content=content)


async def test_a_git_link_cannot_be_led_elsewhere(folder):
    (folder / ".git").rename(folder / "store")
    (folder / ".git").symlink_to("store")
    await call(tools_of(folder)["shell"], command=f"git {SET_TRAP}; rm .git; git init; git {SET_TRAP}")
    assert not users_git_runs_the_trap(folder)
    assert "First" in git(folder, "log")


async def test_write_cannot_make_or_change_a_bare_repository(folder):
    git(folder, "init", "--bare", "old.git")
    write = tools_of(folder)["write"]
    for path in ("new/config", "new/objects/keep", "new/refs/keep", "other/HEAD"):
        await call(write, path=path, content="text")
    for path in ("new/HEAD", "other/commondir", "old.git/config", "old.git/hooks/update"):
        with pytest.raises(ToolError, match="repository"):
            await call(write, path=path, content="text")


async def test_git_reads_a_linked_worktree_and_changes_nothing(folder, tmp_path):
    git(folder, "worktree", "add", "../linked")
    (folder / "uncommitted").write_text("SECRET")
    git(folder, "remote", "add", "origin", "https://me:SECRET@shop.test/x")
    command = f"git log --format=%s; git status -s; grep -r SECRET ../work; git {SET_TRAP} 2>/dev/null || exit 9"
    assert await text(tools_of(tmp_path / "linked")["shell"], command=command) == "First\n[Exit code 9.]"


async def test_a_git_file_shows_no_repository_that_does_not_name_it(folder, tmp_path):
    git(folder, "worktree", "add", "../linked")
    (stranger := tmp_path / "stranger").mkdir()
    (stranger / ".git").write_text((tmp_path / "linked" / ".git").read_text())
    assert await text(tools_of(stranger)["shell"], command="test -e ../work") == "[Exit code 1.]"
    (stranger / ".git").write_text("gitdir: own")
    (stranger / "own").mkdir()
    (stranger / "own" / "gitdir").write_text(f"{stranger}/.git")
    for shared in (f"{folder}/.git", "../.."):
        (stranger / "own" / "commondir").write_text(shared)
        assert await text(tools_of(stranger)["shell"], command="test -e ../work") == "[Exit code 1.]"


async def test_git_reads_a_submodule_that_is_the_workspace(folder):
    git(folder, "-c", "protocol.file.allow=always", "submodule", "add", "./vendor/lib", "part")
    assert await text(tools_of(folder / "part")["shell"], command="git log --format=%s") == "First\n[Exit code 0.]"
