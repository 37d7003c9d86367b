"""What a run stores: raw records, and the metrics, problems, notes and rows that are derived from them."""
