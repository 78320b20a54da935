"""`fit`, `finish` and `sweep`, and what they return."""
