"""From whatever users pass to views and Z: checks, labels, missing rows and text."""
