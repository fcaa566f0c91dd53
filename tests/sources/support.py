import json
from pathlib import Path

from actors.ports import SourceQuery
from orchestrator.tools.tool import ToolContext

SAMPLES = Path(__file__).parent / "samples"
SAVED_FORMS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines around": lambda text: f"\n\n{text}\n\n",
    "no last newline": str.rstrip,
}


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


async def load(source, prompt=""):
    return await source.load(SourceQuery(prompt, source.max_bytes, source.max_entries))


def origins(section):
    return [passage.origin for passage in section.passages]


def texts(section):
    return [passage.text for passage in section.passages]


async def call(source, tool_name, *, tier="operator", max_result_bytes=65536, **arguments):
    tool = next(tool for tool in source.tools() if tool.spec.name == tool_name)
    return await tool.run(ToolContext(None, None, "id", tier, max_result_bytes), tool.parse(json.dumps(arguments)))
