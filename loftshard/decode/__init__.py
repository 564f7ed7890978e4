"""Generation from the packed model: ids in and ids out. Start at decoder.py."""
