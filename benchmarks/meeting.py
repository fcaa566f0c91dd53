"""Lets several processes begin at the same moment."""

from pathlib import Path

import anyio


async def meet(folder, index, processes, patience_seconds=120):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / str(index)).touch()
    with anyio.fail_after(patience_seconds):
        while len(list(folder.iterdir())) < processes:
            await anyio.sleep(0.005)
