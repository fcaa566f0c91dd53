"""Every target by name."""

from fuzz import bodies, cards, framing, given, posts, record, streams, tables, typed

TARGETS = {
    "splitter": (streams.check_splitter, streams.seeds),
    "decoders": (streams.check_decoders, streams.seeds),
    "bodies": (bodies.check_bodies, bodies.seeds),
    "rates": (cards.check_rates, cards.rates_seeds),
    "card-file": (cards.check_card_file, cards.card_file_seeds),
    "dollars": (cards.check_dollars, cards.dollar_seeds),
    "entries": (record.check_entries, record.entry_seeds),
    "checkpoints": (record.check_checkpoint, record.checkpoint_seeds),
    "transcript": (record.check_transcript, record.transcript_seeds),
    "front-matter": (typed.check_front_matter, typed.front_matter_seeds),
    "imports": (typed.check_imports, typed.import_seeds),
    "output": (typed.check_output, typed.output_seeds),
    "lines": (typed.check_lines, typed.line_seeds),
    "tables": (tables.check_table, tables.table_seeds),
    "workbooks": (tables.check_workbook, tables.workbook_seeds),
    "frames": (framing.check_frames, framing.frame_seeds),
    "requests": (framing.check_requests, framing.request_seeds),
    "partial": (framing.check_partial, framing.partial_seeds),
    "posts": (posts.check_posts, posts.seeds),
    "history": (given.check_history, given.history_seeds),
    "pdf": (given.check_pdf, given.pdf_seeds),
    "times": (given.check_time, given.time_seeds),
    "words": (given.check_words, given.word_seeds),
}
