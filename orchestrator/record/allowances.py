"""Which tree each allowance is in. These rows are only an index: its parent and its limit are in that tree's ledger."""

from dataclasses import dataclass

from orchestrator.record.sql import Sql

# Begins a statement in which `below` has an allowance, which is its first parameter, and all that are under it.
BELOW = (
    "WITH RECURSIVE below (name) AS (SELECT CAST(? AS TEXT) UNION SELECT id FROM allowances, below WHERE parent = name)"
)
# No tree has this name. Makers take its lock, or two that claim the same keys in different orders would deadlock.
_MAKERS = "new allowances"


@dataclass(frozen=True, slots=True)
class AllowanceRow:
    """An allowance's account, the tree of the top allowance over it, and its parent's account."""

    id: str
    tree: str
    parent: str | None


def look_up(sql: Sql, allowance_id: str) -> AllowanceRow | None:
    statement = "SELECT id, tree, parent FROM allowances WHERE id = ?"
    rows = sql.query(statement, (allowance_id,)) if allowance_id.isprintable() else ()
    return AllowanceRow(*rows[0]) if rows else None


def claim(sql: Sql, row: AllowanceRow) -> bool:
    """Claim an allowance's key, or return False if another tree has it. Trees are locked separately, so this row
    settles a race between two creators."""
    sql.lock_trees([_MAKERS])
    sql.defer("INSERT INTO allowances VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (row.id, row.tree, row.parent))
    found = look_up(sql, row.id)
    return found is not None and found.tree == row.tree


def count(sql: Sql) -> int:
    return int(sql.query("SELECT count(*) FROM allowances")[0][0])


def listed(sql: Sql, under: str | None) -> list[AllowanceRow]:
    """The rows of all allowances, or of `under` and those below it."""
    select = "SELECT id, tree, parent FROM allowances"
    rows = sql.query(select) if under is None else sql.query(f"{BELOW} {select}, below WHERE id = name", (under,))
    return [AllowanceRow(*row) for row in rows]
