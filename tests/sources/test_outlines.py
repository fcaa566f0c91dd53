import sys

import pytest

from orchestrator.sources.outlines import Outlines
from orchestrator.sources.room import size
from tests.sources.support import SAVED_FORMS, load, origins, texts, write

pytestmark = pytest.mark.anyio

LANGUAGES = {
    "a.py": (
        "KEY = 'hidden'\nclass Café(Shop):  # why\n    @cached\n    async def total(\n        self,\n    ) -> int:\n"
        "        def inner(): ...\n",
        "2: class Café(Shop)\n  4: async def total(self) -> int",
    ),
    "a.js": (
        "const key = 'hidden';\nexport class Cart {\n  add(item) { go() }\n}\nconst sum = (a, b) => a + b;\n"
        "exports.pay = function (n) { go() };\nexport default function main() {}\n",
        "2: class Cart\n  3: add(item)\n5: sum = (a, b) =>\n6: exports.pay = function (n)\n7: function main()",
    ),
    "a.ts": (
        "export interface Cart {\n  add(item: Item): void;\n}\nexport type Id = string;\nenum Size { S }\n"
        "export async function pay<T>(n: T): Promise<T> { return n }\n",
        "1: interface Cart\n  2: add(item: Item): void\n4: type Id = string\n5: enum Size\n"
        "6: async function pay<T>(n: T): Promise<T>",
    ),
    "a.tsx": ("export const Page = () => <b>x</b>;\nexport const db = open('hidden');\n", "1: Page = () =>\n2: db"),
    "a.go": (
        "package a\ntype Cart struct {\n  n int\n}\nfunc (c *Cart) Add(x interface{}) error { return nil }\n",
        "2: type Cart struct\n5: func (c *Cart) Add(x interface{}) error",
    ),
    "a.rs": (
        "pub struct Cart { n: u8 }\nimpl Pay for Cart {\n    fn pay(&self) -> u8 { 1 }\n}\n",
        "1: pub struct Cart\n2: impl Pay for Cart\n  3: fn pay(&self) -> u8",
    ),
    "A.java": (
        "public class Cart {\n  @Override\n  public int total(int n) { return n; }\n  record Line(int n) {}\n}\n",
        "1: public class Cart\n  3: public int total(int n)\n  4: record Line(int n)",
    ),
}


@pytest.mark.parametrize("name", LANGUAGES)
async def test_an_outline_has_signatures_and_lines_but_no_bodies_or_values(repo, name):
    source, outline = LANGUAGES[name]
    for saved in (source, SAVED_FORMS["bom and crlf"](source)):
        write(repo, {name: saved})
        assert texts(await load(Outlines(repo))) == [outline]


async def test_ignored_linked_secret_and_home_files_are_left_out(repo):
    names = ["kept.py", "build/a.py", "app/gen_a.py", "node_modules/a.py", "state/a.py", "id_rsa.py", "../out.py"]
    write(repo, dict.fromkeys(names, "def a(): ...") | {".gitignore": "build/", "app/.gitignore": "gen_*"})
    (repo / "link.py").symlink_to("../out.py")
    assert origins(await load(Outlines(repo, home=repo / "state"))) == ["kept.py"]


@pytest.mark.parametrize("prompt", ["Fix parse_invoice", "Invoices are parsed wrongly", "Look at deep/z.py."])
async def test_the_most_relevant_file_comes_first(repo, prompt):
    write(repo, {f"m{n}.py": f"def other{n}(): ..." for n in range(120)})
    write(repo, {"deep/z.py": "def parse_invoice(): ...", "caller.py": "def main(): parse_invoice()"})
    section = await load(Outlines(repo, max_entries=2), prompt)
    assert origins(section) == ["deep/z.py", "caller.py"]
    assert section.left_out == ("120 of 122 source files: no room, or no definitions",)


async def test_a_long_outline_keeps_what_the_prompt_names_inside_its_class(repo):
    classes = "".join(f"class C{n}:\n    def m{n}(self): ...\n" for n in range(400))
    write(repo, {"a.py": classes + "class Till:\n    def refund(self): ...\n"})
    section = await load(Outlines(repo, max_bytes=500), "refunds fail")
    assert "801: class Till\n  802: def refund(self)\n[" in texts(section)[0]
    assert size(section.passages[0]) <= 500
    assert section.left_out[0].endswith("of 802 definitions")


async def test_discovery_stops_at_its_limit_and_says_so(repo):
    write(repo, dict.fromkeys(["a.py", "b.py", "deep/c.py"], "def a(): ..."))
    section = await load(Outlines(repo, max_files=2))
    assert origins(section) == ["a.py", "b.py"]
    assert section.left_out[0].startswith("discovery stopped after 2 files")


async def test_odd_files_do_not_stop_the_rest(repo):
    files = {"editing.py": "def fine(): ...\ndef (:\n", "binary.py": b"\0\1", "min.js": "function a(){};" * 9000}
    write(repo, files | {"deep.js": "x = {a:\n" * 3000 + "1" + "}\n" * 3000})
    section = await load(Outlines(repo))
    assert origins(section) == ["editing.py"]
    assert "min.js: looks minified" in section.left_out


async def test_a_file_that_makes_its_grammar_crawl_is_given_up(repo):
    write(repo, {"a.ts": "/* a\n" * 100_000, "b.ts": "function fine() {}"})
    section = await load(Outlines(repo))
    assert origins(section) == ["b.ts"]
    assert "a.ts: takes too long to parse" in section.left_out


async def test_long_files_in_any_script_are_parsed_whole(repo):
    write(repo, {"a.py": "".join(f"def 合计{n}(é): ...\n" for n in range(500))})
    [outline] = texts(await load(Outlines(repo, max_bytes=50_000)))
    assert outline.split("\n") == [f"{n + 1}: def 合计{n}(é)" for n in range(500)]


async def test_without_the_extra_the_section_says_what_to_install(repo, monkeypatch):
    write(repo, {"a.py": "def a(): ..."})
    monkeypatch.setitem(sys.modules, "tree_sitter", None)
    section = await load(Outlines(repo))
    assert section.passages == ()
    assert 'pip install ".[outlines]"' in section.left_out[0]
