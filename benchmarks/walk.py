"""Time the walk, a search, a sandboxed command and outlines, in 100,000 files with 200 ignore patterns."""

import json
import tempfile
import time
from pathlib import Path

import anyio

from actors.ports import SourceQuery
from orchestrator.files.walk import walk
from orchestrator.sources.outlines import Outlines, discover
from orchestrator.sources.repository import Repository
from orchestrator.tools.tool import ToolContext
from orchestrator.workspace.workspace import Workspace


def build(root):
    for number in range(2000):
        folder = root / f"package{number // 50}" / f"module{number}"
        folder.mkdir(parents=True)
        for name in range(50):
            (folder / f"file{name}.py").write_text(f"def handle_{number}_{name}(order): ...\n")
    (root / ".gitignore").write_text("".join(f"*.ext{number}\nbuild{number}/\n" for number in range(100)))


def report(name, work):
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    print(f"{name}: {sorted(seconds)[1]:.2f} s, the median of 3 ({result})")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "tree")
        build(root)
        tools = {tool.spec.name: tool for tool in Workspace(root, ["shell"]).tools(Path(scratch, "home"))}

        def call(name, **arguments):
            tool = tools[name]
            return anyio.run(tool.run, ToolContext(None, None, "call"), tool.parse(json.dumps(arguments))).text

        report("walk", lambda: f"{sum(1 for _ in walk(root, max_files=200_000)):,} files")
        report("search", lambda: call("search", pattern="absent"))
        report("shell", lambda: call("shell", command="true"))

        outlines = Outlines(root, home=Path(scratch, "home"))
        repository = Repository.around(root, outlines.home)
        query = SourceQuery("Fix handle_7_3 in module7/file3.py.", outlines.max_bytes, outlines.max_entries)

        def discovered():
            paths, stopped = discover(repository, outlines.max_files)
            return "; ".join([f"{len(paths):,} source files", *stopped])

        report("outline discovery", discovered)
        report("outlines", lambda: f"{len(anyio.run(outlines.load, query).passages)} files ranked and outlined")


if __name__ == "__main__":
    main()
