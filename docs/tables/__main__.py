from docs.tables import PAGES, with_current_tables

for page in PAGES:
    page.write_text(with_current_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
