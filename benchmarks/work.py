"""The work that every contender is given."""

import time

MODEL = "gpt-4.1"
INPUT_USD, OUTPUT_USD = 2, 8  # Its list prices per million tokens, which the peers know.
INSTRUCTIONS = "You help a shop's customers. Look each order up before you answer. " * 30
PROMPT = "Where are my orders?"
WORD = "word "
WORDS = 47  # With the tool call, the finish reason and the usage, a reply has 50 chunks.
CHARACTERS_PER_TURN = len(WORD) * WORDS
TOOL_SCHEMA = {
    "type": "function",
    "function": {
        "name": "find_order",
        "description": "Look an order up.",
        "parameters": {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]},
    },
}

cpu_at_turn: dict[int, float] = {}


async def find_order(number: int) -> str:
    """Look an order up."""
    cpu_at_turn[number] = time.process_time()  # The model asks for order N on turn N.
    return f"Order {number}: " + "packed, labelled and handed to the carrier. " * 9
